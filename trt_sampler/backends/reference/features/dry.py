"""Penalises each token that would extend a repeat."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.repeats import repeat_lengths
from trt_sampler.backends.reference.slot import ends_with
from trt_sampler.common.checks import FLOAT32_MAX


def apply(row: Tensor, context: Context) -> None:
    header, tokens = context.header, context.latest(context.header.dry_window)
    is_breaker = np.zeros(len(row), bool)
    if header.breaker_bitmask:
        is_breaker = context.bits(header.breaker_bitmask, len(row)).numpy()
    most = _tokens_after_breaker(tokens, is_breaker, context)
    lengths = np.zeros(len(row), np.int64)
    np.maximum.at(lengths, tokens, np.minimum(repeat_lengths(tokens), most))
    ids = ((lengths >= header.dry_allowed) & ~is_breaker).nonzero()[0]
    penalties = np.minimum(header.dry_multiplier * header.dry_base ** (lengths[ids] - header.dry_allowed), FLOAT32_MAX)
    values = row[ids]
    row[ids] = (values - row.new_tensor(penalties)).clamp(min=-FLOAT32_MAX).where(values.isfinite(), values)


def _tokens_after_breaker(tokens: list[int], is_breaker: np.ndarray, context: Context) -> int:
    """At most `dry_longest`."""
    header, items = context.header, context.slot.items
    words: dict[int, list[list[int]]] = {}
    if count := header.num_breakers:
        offsets = items(header.breaker_offsets, count + 1)
        backwards = items(header.breaker_tokens, offsets[-1]).tolist()
        for start, end in pairwise(offsets):
            words.setdefault(backwards[start], []).append(backwards[start + 1 : end][::-1])
    for after in range(min(header.dry_longest, len(tokens))):
        at = len(tokens) - 1 - after
        if is_breaker[tokens[at]] or any(ends_with(tokens[:at], word, 0) for word in words.get(tokens[at], ())):
            return after
    return header.dry_longest
