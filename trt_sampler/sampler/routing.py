"""backend="flashinfer": draws the plain sampled rows of a step, and leaves the others to the kernel."""

from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.layout import Flag, Header
from trt_sampler.params import SamplingParams
from trt_sampler.sampling_utils import FlashInferDrawer
from trt_sampler.state import SlotTable
from trt_sampler.step import StepInputs


def is_plain(header: Header, params: SamplingParams) -> bool:
    """Whether temperature, top-k and top-p are all that decides this request's draw."""
    return not (
        params.greedy
        or params.seed is not None
        or params.embedding_bias is not None
        or params.min_tokens
        or header.flags & ~(Flag.TEMPERED | Flag.PROCESSED)
        or header.min_p
        or header.top_p_decay
        or header.num_biases
        or header.allowed_at
        or header.ngram
    )


class Router:
    def __init__(self, args: Args, table: SlotTable, seed: int) -> None:
        self._vocab_size, self._table = args.vocab_size, table
        self._drawer = FlashInferDrawer(table.records.device, args.vocab_size, args.max_num_sequences, seed)
        self._top_k: dict[int, int] = {}  # of each slot that holds a plain request

    def admit(self, slots: tuple[int, ...], header: Header) -> None:
        for slot in slots:
            self._top_k.pop(slot, None)
            if header.flags & Flag.PLAIN:
                self._top_k[slot] = header.top_k

    def draw(self, batch: StepInputs) -> Tensor | None:
        """Returns a token for each node, or -1 where the kernel is to draw. The kernel also finds bad rows' errors.

        The host knows only how many rows are plain. The device finds which, so nothing is uploaded.
        """
        size = len(batch.slots)
        if batch.host_slots is None or len(batch.host_slots) != size:
            raise ValueError(f'backend="flashinfer" routes on the host: give StepInputs.host_slots, {size} of them')
        top_k = [self._top_k[slot] for slot in batch.host_slots if slot in self._top_k]
        if not top_k or not len(batch.logits):
            return None
        logits = batch.logits[:, : self._vocab_size]
        all_rows = len(top_k) == size and batch.logits_rows is None and batch.draft_ids is None
        if all_rows and batch.bitmask is None and batch.processed_rows is None:
            return self._draw(logits, batch.slots, top_k)

        (flags,) = self._table.read(batch.slots, "flags")
        plain = (flags & int(Flag.PLAIN) != 0) & (batch.slots >= 0) & (batch.slots < len(self._table.records))
        entries = plain.int().argsort(descending=True, stable=True)[: len(top_k)]
        rows = entries * batch.num_nodes if batch.logits_rows is None else batch.logits_rows[entries]
        usable = plain[entries] & (rows >= 0) & (rows < len(logits))
        rows = rows.clamp(0, len(logits) - 1)
        if batch.bitmask is not None:
            usable &= (batch.bitmask[rows] == -1).all(1)
        if batch.processed_rows is not None:
            usable &= batch.processed_rows[rows] < 0
        if batch.draft_ids is not None:
            usable &= (batch.draft_ids[entries] < 0).all(1)
        drawn = self._draw(logits.index_select(0, rows), batch.slots[entries], top_k).where(usable, -1)
        tokens = batch.slots.new_full((size * batch.num_nodes,), -1)
        return tokens.index_copy_(0, entries * batch.num_nodes, drawn)

    def _draw(self, logits: Tensor, slots: Tensor, top_k: list[int]) -> Tensor:
        filters = self._table.read(slots, "temperature", "top_k", "top_p")
        return self._drawer.draw(logits, *filters, top_k_max=max(top_k) if min(top_k) else None).contiguous()
