"""The table of slot records on the device, and which slots are free."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.common.transfer import int_staging, snapshot, upload
from trt_sampler.features import FEATURES, FIELD_TYPES, HEADER_INTS, Flag, Header
from trt_sampler.features.feature import FLOAT
from trt_sampler.features.record import Record
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.step.progress import Progress
from trt_sampler.step.sizing import check_limits

_PROGRESS = ("finish", "length")  # what steps change in a sample's header


class NoFreeSlots(ValueError):
    """The request needs more slots than are free now."""


class Summary(NamedTuple):
    """What the host remembers of a slot's record, in order to route its rows."""

    flags: int
    top_k: int
    score_flags: int
    is_routed: bool


class Rewrite(NamedTuple):
    """New records for slots that run. `rows` is on the device, and keeps the progress that the old ones had there."""

    slots: tuple[int, ...]
    record: Record
    rows: torch.Tensor
    embedding_bias: torch.Tensor | None


class SlotTable:
    """Owns the slots. All writes are queued on the current stream, and none waits for it.

    held:            a summary for each slot that is taken.
    with_processors: those of them whose request has logits processors.
    count_tokens:    set by a backend that keeps counts for the penalties. It gets each slot, or int64 tensor of slots,
                     whose record with penalties has just been written.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        self._args, self._device, self.max_seq_len = args, device, args.max_seq_len
        self.count_tokens: Callable[[int | torch.Tensor], None] | None = None
        size = HEADER_INTS + sum(feature.room(args) for feature in FEATURES) + args.max_seq_len
        size += -size % 32  # records start on a cache line
        self.records = torch.zeros(args.max_num_sequences, size, dtype=torch.int32, device=device)
        # A lone beam is always its own parent, so width 1 needs no table.
        self.beam_parents = torch.full(
            (args.max_num_sequences, args.max_seq_len if args.max_beam_width > 1 else 0),
            BEAM_SEARCH_PAD_TOKEN,
            dtype=torch.int16,
            device=device,
        )
        self.held: dict[int, Summary] = {}
        self.with_processors: set[int] = set()
        # Each is kept until the slot's next record, so that none ever holds a dangling address.
        self._embedding_biases: dict[int, torch.Tensor | None] = {}
        self._free = list(range(args.max_num_sequences))[::-1]
        self.records[:, _column("finish")] = -1  # steps skip a slot that holds no request

    @property
    def num_free(self) -> int:
        return len(self._free)

    def encode(self, params: SamplingParams, prompt: np.ndarray, progress: Progress, has_processors: bool) -> Record:
        """Checks the settings against the limits. Changes nothing."""
        args, header = self._args, Header()
        most = args.max_seq_len if params.max_tokens is None else params.max_tokens
        if len(prompt) + (most > 0) > args.max_seq_len:
            raise ValueError(
                f"prompt_ids has {len(prompt)} tokens: max_seq_len={args.max_seq_len} leaves no room for more"
            )
        checks.in_vocabulary("prompt_ids", prompt.max(initial=0), args.vocab_size)
        header.prompt_length, header.max_length = len(prompt), min(len(prompt) + most, args.max_seq_len)
        if any(progress.outputs):
            _check_outputs(progress, header.max_length - len(prompt), args.vocab_size)
        check_limits(params, args)
        beams = params.use_beam_search
        record = Record(header, args, draws=not (beams or params.greedy), has_processors=has_processors)
        features = [feature for feature in FEATURES if feature.encode(params, record)]
        header.flags = flags = sum([feature.flag for feature in features])
        if beams:
            header.lookback = max(feature.lookback(params, record) for feature in features)
        elif args.backend == "flashinfer" and params.seed is None:  # FlashInfer's noise follows the batch
            header.is_routed = record.draws and not flags & ~Flag.ROUTABLE
        header.must_repeat = params.seed is not None
        header.tokens = record.append(prompt)
        return record

    def next_slots(self, count: int) -> tuple[int, ...]:
        """The slots that the next request gets. Changes nothing."""
        if count > len(self._free):
            raise NoFreeSlots(
                f"the request needs {count} slots (n, best_of), and {len(self._free)} of "
                f"max_num_sequences={self._args.max_num_sequences} are free: add it when others have finished"
            )
        return tuple(self._free[: -count - 1 : -1])

    def write(
        self, slots: tuple[int, ...], record: Record, params: SamplingParams, seed: int, progress: Progress
    ) -> None:
        """Writes what `encode` built into these slots."""
        host, embedding_bias = self._stage(slots, record, params, seed, progress)
        if len(slots) == 1 and progress.parents is None:
            size = self.records.shape[1]
            self.records.as_strided(host.shape, (size, 1), slots[0] * size).copy_(host, non_blocking=True)
            self._count(record, slots[0])
        else:
            index = upload(slots, self._device).long()
            self.records[:, : host.shape[1]].index_copy_(0, index, host.to(self._device, non_blocking=True))
            self._count(record, index)
            if progress.parents is not None and self.beam_parents.shape[1]:
                steps = upload(progress.parents, self._device).to(torch.int16)
                self.beam_parents[:, : steps.shape[1]].index_copy_(0, index, steps)
        for slot in slots:
            self._embedding_biases[slot] = embedding_bias

    def prepare_rewrite(self, slots: tuple[int, ...], record: Record, params: SamplingParams, seed: int) -> Rewrite:
        """Joins what `encode` built to these samples' progress, behind the steps in flight. Changes nothing.

        Only the device knows that progress. The tokens move, since they lie behind the settings' lists.
        """
        host, embedding_bias = self._stage(slots, record, params, seed, Progress([()] * len(slots)))
        header, index = record.header, upload(slots, self._device, torch.int64)
        tokens_at, *progress = self.read(index, "tokens", *_PROGRESS)
        tokens = self.records[
            index[:, None], tokens_at[:, None] // 4 + torch.arange(header.max_length, device=self._device)
        ]
        rows = torch.cat([host.to(self._device, non_blocking=True)[:, : header.tokens // 4], tokens], 1)
        for name, values in zip(_PROGRESS, progress, strict=True):
            rows[:, _column(name)] = values
        return Rewrite(slots, record, rows, embedding_bias)

    def rewrite(self, change: Rewrite) -> None:
        """No step may be launched between `prepare_rewrite` and this. It may be repeated after an interrupt."""
        index = upload(change.slots, self._device, torch.int64)
        self.records[:, : change.rows.shape[1]].index_copy_(0, index, change.rows)
        self._count(change.record, index)
        self._embedding_biases.update(dict.fromkeys(change.slots, change.embedding_bias))
        self.take(change.slots, change.record)

    def finish(self, slot: int, reason: FinishReason) -> None:
        """Makes later steps skip this slot."""
        self.records[slot, _column("finish")].fill_(int(reason))

    def take(self, slots: tuple[int, ...], record: Record) -> None:
        """Takes what `next_slots` gave. Like `release`, it may be repeated after an interrupt."""
        header = record.header
        self.held.update(
            dict.fromkeys(slots, Summary(header.flags, header.top_k, header.score_flags, header.is_routed))
        )
        if record.has_processors:
            self.with_processors.update(slots)
        if self._free and self._free[-1] == slots[0]:
            del self._free[-len(slots) :]

    def release(self, slots: Sequence[int]) -> None:
        """Costs no device work: the next owner's record replaces all that a step reads."""
        for slot in slots:
            self.held.pop(slot, None)
            self.with_processors.discard(slot)
        if not self._free or self._free[-1] != slots[0]:
            self._free += slots[::-1]

    def read(self, slots: torch.Tensor, *fields: str) -> list[torch.Tensor]:
        """Header fields of these slots, gathered on the device. A slot out of range reads another's.

        A list's field is the low half of its place.
        """
        headers = self.records[:, :HEADER_INTS].index_select(0, slots.clamp(0, len(self.records) - 1))
        columns = (headers[:, _column(name)].contiguous() for name in fields)
        return [
            c.view(torch.float32) if FIELD_TYPES[name] is FLOAT else c for name, c in zip(fields, columns, strict=True)
        ]

    def fetch(self, slot: int) -> tuple[list[int], int]:
        """A slot's generated tokens and its FinishReason or 0. It waits for the device."""
        record = self.records[slot].cpu().numpy()
        header = Header.from_buffer(record.data)
        return record[header.tokens // 4 :][header.prompt_length : header.length].tolist(), header.finish

    def _count(self, record: Record, slots: int | torch.Tensor) -> None:
        if self.count_tokens is not None and record.header.flags & Flag.PENALTIES:
            self.count_tokens(slots)

    def _stage(
        self, slots: tuple[int, ...], record: Record, params: SamplingParams, seed: int, progress: Progress
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each slot's record on the host, and the bias on the device that they point to."""
        header = record.header
        header.seed = seed % 2**64
        header.first_slot = slots[0]
        header.num_hypotheses = len(progress.hypotheses)
        embedding_bias = None
        if params.embedding_bias is not None:
            embedding_bias = snapshot(params.embedding_bias.detach(), self._device, torch.float32)
            header.embedding_bias = embedding_bias.data_ptr()
        used = record.size
        host, rows = int_staging((len(slots), used + max(map(len, progress.outputs))), self._device)
        for sample, output in enumerate(progress.outputs):
            header.sample = sample
            header.length = header.prompt_length + len(output)
            header.finish = progress.finishes[sample] if progress.finishes else 0
            header.cumulative = progress.cumulatives[sample] if progress.cumulatives else 0.0
            record.write(rows[sample, :used])
            if output:
                rows[sample, used : used + len(output)] = output
        if progress.hypotheses:
            rows[0, header.hypotheses // 4 :].view(np.float32)[: len(progress.hypotheses)] = progress.hypotheses
        return host, embedding_bias


def _column(field: str) -> int:
    return getattr(Header, field).offset // 4


def _check_outputs(progress: Progress, room: int, vocab_size: int) -> None:
    """They may come from a sampler with other limits. One that goes on needs room for another token."""
    for output, finished in zip_longest(progress.outputs, progress.finishes):
        checks.in_vocabulary("output_ids", np.max(output, initial=0), vocab_size)
        if len(output) + (not finished) > room:
            raise ValueError(f"output_ids has {len(output)} tokens, and max_tokens and max_seq_len allow only {room}")
