"""Bans each token that would repeat an n-gram."""

import math

from torch import Tensor

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.repeats import repeat_lengths


def apply(row: Tensor, context: Context) -> None:
    tokens, size = context.latest(context.header.ngram_window), context.header.ngram
    repeats = zip(tokens, repeat_lengths(tokens), strict=True)
    row[[token for token, length in repeats if length >= size - 1 and 0 <= token < len(row)]] = -math.inf
