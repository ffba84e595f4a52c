"""A kept set that is written out as a row, under each rule for ties."""

import math
from dataclasses import replace

from torch import Tensor

from trt_sampler.backends.reference.context import BadRow, Context
from trt_sampler.backends.reference.draw import Kept, keep, keep_all
from trt_sampler.backends.reference.node import Node
from trt_sampler.features import NAMED, WARPERS, Flag, Use
from trt_sampler.layout import Ties

_FILTERS = (NAMED["top_k"].flag, NAMED["top_p"].flag)  # in their order
FILTERED_UNDER = Flag.TEMPERATURE | sum(_FILTERS)


def keep_with_ties(row: Tensor, context: Context, ties: Ties) -> Kept:
    """The temperature, top-k and top-p."""
    temperature = context.header.temperature
    if context.flags & Flag.TEMPERATURE and ties is not Ties.SPLIT:
        for flag in _FILTERS:
            if context.flags & flag:
                row = _down_to_last_of(keep(row, replace(context, flags=Flag.TEMPERATURE | flag)), row)
        return keep_all(row, temperature)
    kept = keep(row, context)
    if ties is Ties.ALL_KEPT and WARPERS["temperature"].use(temperature, len(row)) == Use.ON:
        return keep_all(_down_to_last_of(kept, row), temperature)  # a filter made it greedy
    return kept


def write_row(node: Node, ties: Ties, out: Tensor, *, as_probs: bool) -> bool:
    """Returns whether the row is good."""
    out.fill_(0 if as_probs else -math.inf)
    try:
        kept = keep_with_ties(node.raw, node.context, ties)
    except BadRow:
        return False
    out[kept.ids] = (kept.logprobs.exp() if as_probs else node.raw[kept.ids]).to(out.dtype)
    return True


def _down_to_last_of(kept: Kept, row: Tensor) -> Tensor:
    return row.masked_fill(row < row[kept.ids].min(), -math.inf)
