"""Until the sequence is long enough, bans what would end it."""

import math

from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    header = context.header
    if context.position < header.min_length:
        row[[last for last, _ in context.slot.stops_due(context.history)]] = -math.inf
        row[context.ids(header.early_ids, header.num_early_ids, len(row))] = -math.inf
