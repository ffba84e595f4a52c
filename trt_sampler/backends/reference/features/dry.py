"""Penalises each token that would extend a repeat."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.repeats import repeat_lengths
from trt_sampler.common.checks import FLOAT32_MAX


def apply(row: Tensor, context: Context) -> None:
    header, tokens = context.header, context.latest(context.header.dry_window)
    is_breaker = np.zeros(len(row), bool)
    if header.breaker_bitmask:
        is_breaker = context.bits(header.breaker_bitmask, len(row)).numpy()
    most = _tokens_after_breaker(tokens, is_breaker, context)
    lengths = np.zeros(len(row), np.int64)
    ids, repeats = np.array([tokens, repeat_lengths(tokens)], np.int64)
    known = (ids >= 0) & (ids < len(row))  # only an engine can give others
    np.maximum.at(lengths, ids[known], np.minimum(repeats[known], most))
    ids = ((lengths >= header.dry_allowed) & ~is_breaker).nonzero()[0]
    penalties = np.minimum(header.dry_multiplier * header.dry_base ** (lengths[ids] - header.dry_allowed), FLOAT32_MAX)
    values = row[ids]
    row[ids] = (values - row.new_tensor(penalties)).clamp(min=-FLOAT32_MAX).where(values.isfinite(), values)


def _tokens_after_breaker(tokens: list[int], is_breaker: np.ndarray, context: Context) -> int:
    """At most `dry_longest`."""
    header, items = context.header, context.slot.items
    words = set()
    if count := header.num_breakers:
        offsets = items(header.breaker_offsets, count + 1)
        stored = items(header.breaker_tokens, offsets[-1]).tolist()
        words = {tuple(stored[start:end]) for start, end in pairwise(offsets)}
    backwards, sizes = tuple(reversed(tokens)), set(map(len, words))  # the words are stored backwards too
    for after, token in enumerate(backwards[: header.dry_longest]):
        is_single = 0 <= token < len(is_breaker) and is_breaker[token]
        if is_single or any(backwards[after : after + size] in words for size in sizes):
            return after
    return header.dry_longest
