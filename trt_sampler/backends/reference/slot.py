"""A readable view of one row's header, parameters and lists."""

import copy
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from trt_sampler.backends.reference.repeats import repeat_lengths
from trt_sampler.features import NAMED, Header
from trt_sampler.features.header import STOP_INTS, STOPS_IN_HEADER
from trt_sampler.layout import FinishReason


class Slot:
    """Writes to `header` and to the lists go to the record itself.

    start:       the record's address, or 0 for a row whose header came from columns.
    extra_flags: the flags that such a row has from its record of extra settings.
    """

    def __init__(self, header: Any, start: int = 0, extra_flags: int = 0) -> None:
        self.header, self._start, self.extra_flags = header, start, extra_flags
        self.is_out_of_range = False  # a caller's length or count points past its tensor

    @classmethod
    def of(cls, record: np.ndarray) -> "Slot":
        return cls(Header.from_buffer(record.data), record.ctypes.data)

    def changed(self, changes: dict[str, float]) -> "Slot":
        """With a header of its own."""
        slot = copy.copy(self)
        slot.header = Header.from_buffer_copy(self.header)
        for name, value in changes.items():
            setattr(slot.header, name, value)
        return slot

    def items(self, at: int, count: int, dtype: type = np.int32) -> np.ndarray:
        """A list of int32 or fp32."""
        if not count:
            return np.empty(0, dtype)
        return np.frombuffer(memoryview((ctypes.c_int32 * count).from_address(self._start + at)), dtype)

    def tokens(self, count: int) -> np.ndarray:
        return self.items(self.header.tokens, count)

    def history(self) -> list[int]:
        """An engine need not give its tokens if nothing reads them."""
        return self.tokens(self.header.length).tolist() if self.header.tokens and not self.is_out_of_range else []

    def stops_due(self, history: list[int]) -> Iterator[tuple[int, int]]:
        """Each token that would complete a stop, with its FinishReason. A stop lies wholly in the output."""
        header = self.header
        stops = self.items(4 * header.stops_at, STOP_INTS * header.num_stops).tolist()
        stops[: STOP_INTS * STOPS_IN_HEADER] = header.first_stops[: len(stops)]  # as the kernel reads them
        for at in range(0, len(stops), STOP_INTS):
            last, reason, prefix_at, length = stops[at : at + STOP_INTS]
            if ends_with(history, self.items(4 * prefix_at, length).tolist(), header.prompt_length):
                yield last, reason

    def finish_reasons(self, history: list[int], tokens: list[int]) -> list[int]:
        """For each possible next token, why it would end the sequence, or 0. An engine decides that itself."""
        reasons: dict[int, int] = {}
        for last, reason in self.stops_due(history):
            reasons[last] = min(reasons.get(last, reason), reason)
        is_full = self._start and len(history) + 1 >= self.header.max_length
        found = [reasons.get(token, int(FinishReason.LENGTH) if is_full else 0) for token in tokens]
        if not self.header.flags & NAMED["repetition"].flag:
            return found
        return [reason or self._loop_reason([*history, token]) for reason, token in zip(found, tokens, strict=True)]

    def loops(self, history: list[int]) -> bool:
        """Whether repetition detection is on, and finds that the output ends with copies of one block."""
        header = self.header
        if not header.flags & NAMED["repetition"].flag or len(history) < header.loops_from:
            return False
        output = history[header.prompt_length :]
        return ends_in_loop(output, header.min_pattern, header.max_pattern, header.pattern_count)

    def thinking_since(self, history: list[int]) -> int | None:
        """The position after the start sequence of the thinking block that is open, if there is a budget."""
        header = self.header
        if not header.flags & NAMED["thinking"].flag:
            return None
        ids = self.items(header.start_ids, (header.closing_ids - header.start_ids) // 4).tolist()
        start, exits = ids[: header.num_start_ids], ids[header.num_start_ids :]
        end = self.items(header.closing_ids, header.num_closing_ids)[-header.num_end_ids :].tolist()
        return open_thought(history, start, end, exits)

    def _loop_reason(self, history: list[int]) -> int:
        return int(FinishReason.REPETITION) if self.loops(history) and self.thinking_since(history) is None else 0


def ends_with(history: list[int], tokens: list[int], earliest: int) -> bool:
    """Whether the history ends with these tokens, which may not begin before position `earliest`."""
    start = len(history) - len(tokens)
    return start >= earliest and history[start:] == tokens


def open_thought(history: list[int], start: list[int], end: list[int], exits: list[int]) -> int | None:
    """The position after the last start sequence, unless the end sequence or an exit has followed it."""
    for at in reversed(range(len(history))):
        if history[at] in exits or history[at : at + len(end)] == end:
            return None
        if history[at : at + len(start)] == start:
            return at + len(start)
    return None


def ends_in_loop(tokens: list[int], shortest: int, longest: int, count: int) -> bool:
    """Whether they end with `count` copies of a block of such a length. It takes linear time."""
    lengths = repeat_lengths(tokens[-longest * count :])
    return any(lengths[-size] >= size * (count - 1) for size in range(shortest, len(lengths) // count + 1))
