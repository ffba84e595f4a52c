"""Rules on a sequence's text, which reach the sampler as a bitmask."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width, pack_bitmask
from trt_sampler.text.spelling import Spelling
from trt_sampler.text.strings import Search, StringSet, searches_for
from trt_sampler.text.vocabulary import Vocabulary


class Constraint(Protocol):
    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        """Clears the bits of the tokens that may not follow `output_ids`, in one int32 row of a bitmask.

        Calls come in any order: for each sample, beam and draft, also for drafts that break the rule.
        """


class BadStrings:
    """Bans every token that would complete one of the strings.

    It looks at bytes, so it holds however the text is split into tokens.
    """

    def __init__(self, searches: Sequence[Search]) -> None:
        self._searches = searches

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        for spelling, strings in self._searches:
            for begun in (b"", *strings.begun(spelling.tail(output_ids, strings.longest))):
                row &= _not_completing(spelling, strings, begun)


class EarlyStops:
    """Bans stop strings until `min_tokens` are out, except where the rules before it allow nothing else."""

    def __init__(self, searches: Sequence[Search], min_tokens: int) -> None:
        self._ban, self._min_tokens = BadStrings(searches), min_tokens

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        if len(output_ids) < self._min_tokens:
            left = row.copy()
            self._ban.restrict(output_ids, left)
            if left.any():
                row[:] = left


class Guarded:
    """Runs one request's constraints. If one raises, the row allows nothing and `fail` is told why."""

    def __init__(self, constraints: Sequence[Constraint], fail: Callable[[str], None]) -> None:
        self._constraints, self._fail = constraints, fail

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        try:
            for constraint in self._constraints:
                constraint.restrict(output_ids, row)
        except Exception as error:  # whatever a caller's code raises must end its own request alone
            row[:] = 0
            self._fail(f"a constraint raised {type(error).__name__}: {checks.one_line(str(error))}")


def string_bans(
    vocabulary: Vocabulary, stop: str | Sequence[str], bad: str | Sequence[str], min_tokens: int | None
) -> dict[str, Constraint]:
    """By the setting behind each. They go after any other constraints, in this order."""
    bans: dict[str, Constraint] = {}
    if banned := searches_for(vocabulary, "bad", bad):
        bans["bad"] = BadStrings(banned)
    if (stops := searches_for(vocabulary, "stop", stop)) and min_tokens:
        bans["stop"] = EarlyStops(stops, min_tokens)
    return bans


def build_bitmask(rows: Sequence[tuple[Sequence[Constraint], Sequence[int]]], vocab_size: int) -> Tensor | None:
    """The bitmask for rows given as (constraints, output so far), or None if no row has a constraint."""
    if not any(constraints for constraints, _ in rows):
        return None
    bitmask = np.full((len(rows), bitmask_width(vocab_size)), -1, np.int32)
    for row, (constraints, output_ids) in zip(bitmask, rows, strict=True):
        for constraint in constraints:
            constraint.restrict(output_ids, row)
    return torch.from_numpy(bitmask)


@lru_cache(maxsize=4096)
def _not_completing(spelling: Spelling, strings: StringSet, begun: bytes) -> np.ndarray:
    """The bits of the tokens that complete no string after its beginning `begun`, or by themselves for b""."""
    completing = spelling.starting_with if begun else spelling.containing
    allowed = np.ones(len(spelling.pieces), bool)
    allowed[[id_ for rest in strings.rests(begun) for id_ in completing(rest)]] = False
    return pack_bitmask(allowed)
