"""Bans the tokens that a record's bitmask or an engine's list lacks."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    header = context.header
    if header.allowed_bitmask:
        is_allowed = context.bits(header.allowed_bitmask, len(row))
    else:
        is_allowed = torch.zeros_like(row, dtype=torch.bool)
        is_allowed[context.ids(header.allowed_ids, header.num_allowed, len(row))] = True
    row[~is_allowed] = -math.inf
