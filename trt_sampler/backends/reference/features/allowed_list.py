"""Bans the tokens that a list lacks."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    ids = context.ids(context.header.allowed_ids, context.header.num_allowed, len(row))
    row.copy_(torch.full_like(row, -math.inf).index_put_((ids,), row[ids]))
