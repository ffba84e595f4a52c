"""Finds, among token sequences that were seen before, the one that a new sequence can go on from."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import itemgetter, ne

Tokens = tuple[int, ...]


def nearest(entries: Sequence[tuple[Tokens, object]], tokens: Tokens) -> tuple[int, int]:
    """The index of an entry that shares the longest prefix with `tokens`, and that prefix's length.

    entries: at least one, sorted by their tokens. Of two that share as much, the earlier wins: it may be the prefix.
    """
    place = bisect_left(entries, tokens, key=itemgetter(0))
    neighbours = range(max(place - 1, 0), min(place + 1, len(entries)))
    return max(((at, _shared(entries[at][0], tokens)) for at in neighbours), key=itemgetter(1))


def _shared(first: Tokens, second: Tokens) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next(compress(count(), map(ne, first, second)), len(second))
