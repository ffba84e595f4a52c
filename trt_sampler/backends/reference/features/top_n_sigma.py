"""Keeps the logits within n standard deviations of the best. It is the first filter."""

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    values = candidates.row[candidates.ids].double()
    spread = float(values.std(correction=0))
    return candidates.only(candidates.ids[values >= values.max() - (spread and context.header.top_n_sigma * spread)])
