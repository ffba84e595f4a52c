"""Keeps the tokens above a cutoff that falls as the entropy grows."""

import math

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    eta = context.header.eta_cutoff
    return candidates.at_least(min(eta, math.sqrt(eta) * math.exp(-candidates.entropy())))
