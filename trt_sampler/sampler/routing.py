"""backend="flashinfer": draws the rows of a step that FlashInfer can serve, and leaves the others to the kernel."""

from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.sampling_utils import FlashInferDrawer
from trt_sampler.step import SlotTable, StepInputs


class Router:
    def __init__(self, args: Args, table: SlotTable, seed: int) -> None:
        self._vocab_size, self._table = args.vocab_size, table
        self._drawer = FlashInferDrawer(table.records.device, args.vocab_size, args.max_num_sequences, seed)

    def draw(self, inputs: StepInputs) -> Tensor | None:
        """Returns a token for each node, or -1 where the kernel is to draw. The kernel also finds bad rows' errors.

        The host knows only how many rows are routed. The device finds which, so nothing is uploaded.
        """
        size = len(inputs.slots)
        if inputs.host_slots is None or len(inputs.host_slots) != size:
            raise ValueError(f'backend="flashinfer" routes on the host: give StepInputs.host_slots, {size} of them')
        top_k = [held.top_k for held in map(self._table.held.get, inputs.host_slots) if held and held.is_routed]
        if not top_k or not len(inputs.logits):
            return None
        logits = inputs.logits[:, : self._vocab_size]
        all_rows = len(top_k) == size and inputs.logits_rows is None and inputs.draft_ids is None
        if all_rows and inputs.bitmask is None and inputs.processed_rows is None:
            return self._draw(logits, inputs.slots, top_k)

        (is_routed,) = self._table.read(inputs.slots, "is_routed")
        routed = (is_routed != 0) & (inputs.slots >= 0) & (inputs.slots < len(self._table.records))
        entries = routed.int().argsort(descending=True, stable=True)[: len(top_k)]
        rows = entries * inputs.num_nodes if inputs.logits_rows is None else inputs.logits_rows[entries]
        usable = routed[entries] & (rows >= 0) & (rows < len(logits))
        rows = rows.clamp(0, len(logits) - 1)
        if inputs.bitmask is not None:
            usable &= (inputs.bitmask[rows] == -1).all(1)
        if inputs.processed_rows is not None:
            usable &= inputs.processed_rows[rows] < 0
        if inputs.draft_ids is not None:
            usable &= (inputs.draft_ids[entries] < 0).all(1)
        drawn = self._draw(logits.index_select(0, rows), inputs.slots[entries], top_k).where(usable, -1)
        tokens = inputs.slots.new_full((size * inputs.num_nodes,), -1)
        return tokens.index_copy_(0, entries * inputs.num_nodes, drawn)

    def _draw(self, logits: Tensor, slots: Tensor, top_k: list[int]) -> Tensor:
        filters = self._table.read(slots, "temperature", "top_k", "top_p")
        return self._drawer.draw(logits, *filters, top_k_max=max(top_k) if min(top_k) else None).contiguous()
