"""Bans each token that would repeat an n-gram."""

import math

from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    history, size = context.history, context.header.ngram - 1
    tail = history[len(history) - size :]
    row[[history[at] for at in range(size, len(history)) if history[at - size : at] == tail]] = -math.inf
