"""Keeps the best k tokens."""

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    return candidates.only(candidates.best_first(context.header.top_k))
