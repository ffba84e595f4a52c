"""One logits row with the history that it continues: everything up to the draw."""

import math
from functools import cached_property

from torch import Tensor

from trt_sampler.backends.reference.adjust import BadRow, adjust, require_finite
from trt_sampler.backends.reference.draw import Filters, Kept, keep, race
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.layout import Purpose, RowError
from trt_sampler.step import StepInputs


class Node:
    """Its properties raise BadRow. They are lazy, so a row that nothing reaches cannot fail.

    row:   its index into the logits.
    place: its index into the outputs that go by node.
    """

    def __init__(self, batch: StepInputs, vocab_size: int, slot: Slot, path: list[int], row: int, place: int) -> None:
        self._batch, self._vocab_size, self._row = batch, vocab_size, row
        self.slot, self.place, self.depth = slot, place, len(path)
        self.history = slot.history() + path
        self.filters = Filters.of(slot, self.history)

    @cached_property
    def raw(self) -> Tensor:
        """The row in fp32, with -inf outside a shard."""
        logits, offset = self._batch.logits, self._batch.vocab_offset
        if not 0 <= self._row < len(logits):
            raise BadRow(RowError.MISPLACED)
        row = self._within_shard(logits[self._row, : max(self._vocab_size - offset, 0)].detach().float())
        require_finite(row, RowError.RAW_NOT_FINITE)
        return row

    @cached_property
    def adjusted(self) -> Tensor:
        return self.adjust(self.raw)

    @cached_property
    def kept(self) -> Kept:
        return keep(self.adjusted, self.filters)

    def adjust(self, row: Tensor) -> Tensor:
        batch = self._batch
        if batch.processed_rows is not None and batch.processed_logits is not None:
            index = int(batch.processed_rows[self._row])
            if 0 <= index < len(batch.processed_logits):
                shard = slice(batch.vocab_offset, batch.vocab_offset + batch.logits.shape[1])
                row = self._within_shard(batch.processed_logits[index, shard])
        return adjust(row, self.slot, self.history, None if batch.bitmask is None else batch.bitmask[self._row])

    def noise(self, purpose: Purpose = Purpose.TARGET) -> Noise:
        header = self.slot.header
        depth = 0 if purpose is Purpose.TARGET else self.depth
        return Noise(header.seed, len(self.history), header.sample, purpose, depth)

    def draw(self, purpose: Purpose = Purpose.TARGET) -> int:
        return race(self.kept.ids, self.kept.logprobs, self.noise(purpose))

    def _within_shard(self, columns: Tensor) -> Tensor:
        if len(columns) == self._vocab_size:
            return columns
        row = columns.new_full((self._vocab_size,), -math.inf)
        row[self._batch.vocab_offset :][: len(columns)] = columns
        return row
