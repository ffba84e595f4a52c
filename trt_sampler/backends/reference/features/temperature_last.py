"""Applies the temperature, which the filters before this one have gone without."""

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    return Candidates(candidates.row, candidates.scaled / context.header.temperature, candidates.ids)
