"""Finds, among token sequences that were seen before, the one that a new sequence can go on from."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import itemgetter
from typing import TypeVar

Tokens = tuple[int, ...]
T = TypeVar("T", Tokens, bytes)


def nearest(entries: Sequence[tuple[T, object]], tokens: T) -> tuple[int, int]:
    """The index of an entry that shares the longest prefix with `tokens`, and that prefix's length.

    entries: at least one, sorted by their tokens. Of two that share as much, the earlier wins: it may be the prefix.
    """
    place = bisect_left(entries, tokens, key=itemgetter(0))
    neighbours = range(max(place - 1, 0), min(place + 1, len(entries)))
    return max(((at, _shared(entries[at][0], tokens)) for at in neighbours), key=itemgetter(1))


def _shared(first: T, second: T) -> int:
    if second[: len(first)] == first:
        return len(first)
    return bisect_left(range(len(first)), True, key=lambda at: first[: at + 1] != second[: at + 1])
