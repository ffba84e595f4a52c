"""Keeps the tokens with a probability of epsilon or more."""

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    return candidates.at_least(context.header.epsilon_cutoff)
