"""Bans the tokens that a bitmask lacks."""

import math

from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    row[~context.bits(context.header.allowed_bitmask, len(row))] = -math.inf
