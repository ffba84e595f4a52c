"""A vocabulary's bytes, indexed for finding the tokens that hold a given string."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

import numpy as np

_HEAD = 8  # bytes, so that a head is one uint64


class Spelling:
    """`pieces[id]` is a token's bytes. Each index is built when it is first needed."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces

    def tail(self, token_ids: Sequence[int], size: int) -> bytes:
        """The last `size` bytes that these tokens spell, or a few more. Earlier tokens are not read."""
        pieces = []
        for token in reversed(token_ids):
            if size <= 0:
                break
            pieces.append(self.pieces[token])
            size -= len(pieces[-1])
        return b"".join(reversed(pieces))

    def starting_with(self, string: bytes) -> list[int]:
        pieces, ids = self._sorted
        return ids[span_starting_with(pieces, string)]

    def ending_with(self, string: bytes) -> list[int]:
        return self._backwards.starting_with(string[::-1])

    def longest_beginning(self, text: bytes) -> int | None:
        """The token that spells most of the text's beginning. Of equal ones the last, as byte fallbacks come first."""
        pieces, ids = self._sorted
        found = None
        for size in range(1, len(text) + 1):
            place = bisect_right(pieces, beginning := text[:size])
            if place and pieces[place - 1] == beginning:
                found = ids[place - 1]
            if place == len(pieces) or not pieces[place].startswith(beginning):
                break
        return found

    def containing(self, string: bytes) -> list[int]:
        heads, ids = self._heads
        low, high = (np.frombuffer(string[:_HEAD].ljust(_HEAD, fill), ">u8")[0] for fill in (b"\0", b"\xff"))
        candidates = ids[heads.searchsorted(low) : heads.searchsorted(high, "right")]
        return [id_ for id_ in candidates.tolist() if string in self.pieces[id_]]

    @cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        ids = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        return [self.pieces[id_] for id_ in ids], ids

    @cached_property
    def _backwards(self) -> "Spelling":
        return Spelling([piece[::-1] for piece in self.pieces])

    @cached_property
    def _heads(self) -> tuple[np.ndarray, np.ndarray]:
        """The head at every byte of the joined pieces, sorted, and the token in which each begins."""
        joined = b"".join(self.pieces)
        heads = np.ndarray(len(joined), ">u8", joined + bytes(_HEAD), strides=(1,)).astype(np.uint64)
        ids = np.repeat(np.arange(len(self.pieces)), list(map(len, self.pieces)))
        order = heads.argsort()
        return heads[order], ids[order]


def span_starting_with(ordered: Sequence[bytes], start: bytes) -> slice:
    """Where the strings that begin with `start` lie in a sorted list."""
    first = bisect_left(ordered, start)
    return slice(first, bisect_left(ordered, True, first, key=lambda string: not string.startswith(start)))
