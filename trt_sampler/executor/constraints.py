"""Rules on a sequence's text, which reach the sampler as a bitmask."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.executor.text import overlaps
from trt_sampler.executor.vocabulary import Vocabulary, utf8
from trt_sampler.layout import bitmask_words, pack_bitmask


class Constraint(Protocol):
    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        """Clears the bits of the tokens that may not follow `output_ids`, in one int32 row of a bitmask.

        Calls come in any order: for each sample, beam and draft, also for drafts that break the rule.
        """


class BadStrings:
    """Bans every token that would complete one of the strings, in the first `until` tokens or for good.

    It looks at bytes, so it holds however the text is split into tokens.
    """

    def __init__(self, vocabulary: Vocabulary, strings: Sequence[bytes], until: int | None = None) -> None:
        self._vocabulary, self._strings, self._until = vocabulary, strings, until

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        if self._until is not None and len(output_ids) >= self._until:
            return
        text = self._vocabulary.spell(output_ids)
        for string in self._strings:
            for begun in (0, *overlaps(text, string)):
                row &= ~_completing(self._vocabulary, string, begun)


def as_strings(name: str, strings: str | Sequence[str]) -> list[bytes]:
    """Checks stop or bad strings, and returns their bytes."""
    listed = [strings] if isinstance(strings, str) else checks.items(name, strings)
    encoded = [utf8(f"{name}[{index}]", string) for index, string in enumerate(listed)]
    if any(not string or "\ufffd" in string for string in listed):
        raise ValueError(f"{name} cannot hold an empty string or U+FFFD, got {strings!r}")
    return encoded


def string_bans(
    vocabulary: Vocabulary, stop: str | Sequence[str], bad: str | Sequence[str], min_tokens: int | None
) -> dict[str, BadStrings]:
    """By the setting behind each. Like stop words, stop strings are banned until `min_tokens` are out."""
    bans = {}
    if banned := as_strings("bad", bad):
        bans["bad"] = BadStrings(vocabulary, banned)
    if (stops := as_strings("stop", stop)) and min_tokens:
        bans["stop"] = BadStrings(vocabulary, stops, until=min_tokens)
    return bans


def build_bitmask(rows: Sequence[tuple[Sequence[Constraint], Sequence[int]]], vocab_size: int) -> Tensor | None:
    """The bitmask for rows given as (constraints, output so far), or None if no row has a constraint."""
    if not any(constraints for constraints, _ in rows):
        return None
    bitmask = np.full((len(rows), bitmask_words(vocab_size)), -1, np.int32)
    for row, (constraints, output_ids) in zip(bitmask, rows, strict=True):
        for constraint in constraints:
            constraint.restrict(output_ids, row)
    return torch.from_numpy(bitmask)


@lru_cache(maxsize=4096)
def _completing(vocabulary: Vocabulary, string: bytes, begun: int) -> np.ndarray:
    """The bits of the tokens that complete `string` after `begun` of its bytes."""
    pieces, rest = vocabulary.pieces, string[begun:]
    return pack_bitmask(np.array([piece.startswith(rest) if begun else rest in piece for piece in pieces], bool))
