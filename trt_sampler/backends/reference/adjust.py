"""From raw logits to those that a draw sees: bias, penalties and bans, all in fp32."""

import math

from torch import Tensor

from trt_sampler.backends.reference.context import BadRow, Context, unpack
from trt_sampler.backends.reference.features import switched_on
from trt_sampler.features import NAMED, Stage
from trt_sampler.layout import RowError


def require_finite(row: Tensor, error: RowError) -> None:
    if len(row) and not row.max().item() < math.inf:
        raise BadRow(error)


def adjust(row: Tensor, context: Context, bitmask: Tensor | None) -> Tensor:
    """Returns a new row, with -inf for banned tokens."""
    row = row.clone()
    last = context.flags & NAMED["logit_bias"].flag if context.header.penalties_first else 0
    for feature in (*switched_on(context.flags & ~last, Stage.BIAS, Stage.PENALTY), *switched_on(last, Stage.BIAS)):
        feature.apply(row, context)
    require_finite(row, RowError.ADJUSTED_NOT_FINITE)
    for feature in switched_on(context.flags, Stage.BAN):
        feature.apply(row, context)
    if bitmask is not None:
        row[~unpack(bitmask, len(row))] = -math.inf
    return row
