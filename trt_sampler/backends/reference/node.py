"""One logits row with the history that it continues: everything up to the draw."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from trt_sampler.backends.reference.adjust import adjust, require_finite
from trt_sampler.backends.reference.context import BadRow, Context, finite_bias
from trt_sampler.backends.reference.draw import Kept, keep, race
from trt_sampler.backends.reference.features import switched_on, watermark
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.features import NAMED, Flag, Stage
from trt_sampler.layout import Purpose, RowError
from trt_sampler.step.tensors import VocabularyMap


@dataclass(frozen=True)
class Rows:
    """A step's tensors that go by logits row, as in `StepInputs`."""

    vocab_size: int
    logits: Tensor
    bitmask: Tensor | None = None
    processed_logits: Tensor | None = None
    processed_rows: Tensor | None = None
    vocab_offset: int = 0
    processed_has_biases: bool = False  # as an engine's rows do

    def processed(self, row: int) -> Tensor | None:
        """What takes the place of this row's logits, if anything."""
        if self.processed_rows is None or self.processed_logits is None or not 0 <= row < len(self.logits):
            return None
        index, shard = int(self.processed_rows[row]), slice(self.vocab_offset, self.vocab_offset + self.logits.shape[1])
        if not 0 <= index < len(self.processed_logits):
            return None
        columns = self.processed_logits[index, shard]
        return self.within_shard(finite_bias(columns) if self.processed_has_biases else columns)

    def within_shard(self, columns: Tensor) -> Tensor:
        if len(columns) == self.vocab_size:
            return columns
        row = columns.new_full((self.vocab_size,), -math.inf)
        row[self.vocab_offset :][: len(columns)] = columns
        return row


def widened(logits: Tensor, narrow: VocabularyMap | None) -> Tensor:
    """A drafter's logits over the target's ids."""
    return logits if narrow is None else logits[:, narrow.columns].masked_fill(narrow.columns < 0, -math.inf)


class Node:
    """Its properties raise BadRow. They are lazy, so a row that nothing reaches cannot fail.

    row:   its index into the logits.
    place: its index into the outputs that go by node.
    mask:  the features that count, of those that the slot has.
    """

    def __init__(self, rows: Rows, slot: Slot, path: list[int], row: int, place: int, mask: int = -1) -> None:
        self._rows, self.row, self._mask = rows, row, mask
        self.slot, self.place, self.depth = slot, place, len(path)
        self.history = slot.history() + path
        self.context = Context(slot, slot.header.flags & mask, self.history, path, slot.header.length + len(path))
        self.greedy = not self.context.flags & Flag.TEMPERATURE
        self.temperature = 1.0 if self.greedy else slot.header.temperature
        self.has_yielded = False  # `adjusted` has lifted min_tokens

    def with_header(self, **changes: float) -> "Node":
        """The same row and history, under other settings."""
        return Node(self._rows, self.slot.changed(changes), self.context.drafts, self.row, self.place, self._mask)

    @property
    def bitmask(self) -> Tensor | None:
        has_row = 0 <= self.row < len(self._rows.logits)
        return self._rows.bitmask[self.row] if has_row and self._rows.bitmask is not None else None

    @cached_property
    def raw(self) -> Tensor:
        """The row in fp32, with -inf outside a shard."""
        rows = self._rows
        if self.slot.is_out_of_range:
            raise BadRow(RowError.OUT_OF_RANGE)
        if not 0 <= self.row < len(rows.logits):
            raise BadRow(RowError.MISPLACED)
        if self.context.flags & Flag.PROCESSORS and rows.processed(self.row) is None:
            raise BadRow(RowError.UNPROCESSED)
        row = rows.within_shard(rows.logits[self.row, : max(rows.vocab_size - rows.vocab_offset, 0)].detach().float())
        require_finite(row, RowError.RAW_NOT_FINITE)
        return row

    @cached_property
    def adjusted(self) -> Tensor:
        for feature in switched_on(self.context.flags, Stage.FORCE):
            if (forced := feature.force(self.context)) is not None:
                row = self.raw.new_full(self.raw.shape, -math.inf)
                if 0 <= forced - self._rows.vocab_offset < self._rows.logits.shape[1]:  # another shard may have it
                    row[forced] = 0
                return row
        row, context, min_tokens = self.adjust(self.raw), self.context, NAMED["min_tokens"].flag
        if context.flags & min_tokens and context.header.yields and row.max() == -math.inf:
            self.context, self.has_yielded = replace(context, flags=context.flags & ~min_tokens), True
            return self.adjust(self.raw)
        return row

    @cached_property
    def kept(self) -> Kept:
        return keep(self.adjusted, self.context)

    @cached_property
    def processed(self) -> Tensor:
        """The adjusted row without the tokens ahead of the kept set, which typical and XTC can leave out."""
        row, ids = self.adjusted, self.kept.ids
        top = row[ids].max()
        is_ahead = row > top
        first = int(ids[row[ids] == top].min())
        is_ahead[:first] |= row[:first] == top
        return row.masked_fill(is_ahead, -math.inf)

    def adjust(self, row: Tensor) -> Tensor:
        processed = self._rows.processed(self.row)
        return adjust(row if processed is None else processed, self.context, self.bitmask)

    def noise(self, purpose: Purpose = Purpose.TARGET) -> Noise:
        is_marked = purpose is Purpose.TARGET and self.context.flags & Flag.WATERMARK
        return (watermark.noise(self.context) if is_marked else None) or self.context.noise(purpose)

    def draw(self, purpose: Purpose = Purpose.TARGET) -> int:
        return race(self.kept.ids, self.kept.logprobs, self.noise(purpose))
