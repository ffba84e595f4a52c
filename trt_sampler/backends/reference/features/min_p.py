"""Keeps the tokens that are at least `min_p` times as likely as the best."""

import math

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    ids = candidates.ids
    return candidates.only(ids[candidates.scaled[ids] >= math.log(context.header.min_p)])
