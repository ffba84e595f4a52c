"""Keeps the fewest tokens of mass p whose surprise is nearest to the entropy, and their ties."""

from trt_sampler.backends.reference.context import Candidates, Context


def keep(candidates: Candidates, context: Context) -> Candidates:
    logprobs = candidates.logprobs()
    distances = (logprobs + candidates.entropy()).abs()
    order = distances.argsort()
    last = min(int((logprobs[order].exp().cumsum(0) < context.header.typical_p).sum()), len(order) - 1)
    return candidates.only(candidates.ids[distances <= distances[order[last]]])
