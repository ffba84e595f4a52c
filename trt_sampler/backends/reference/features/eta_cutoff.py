"""Keeps the tokens above a cutoff that falls as the entropy grows."""

import math

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    eta = min(context.header.eta_cutoff, 1)  # a column's value is unchecked
    return candidates.at_least(min(eta, math.sqrt(eta) * math.exp(-candidates.entropy())))
