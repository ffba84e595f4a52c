"""Keeps the fewest best tokens whose share of the mass reaches p."""

from trt_sampler.backends.reference.context import Candidates, Context
from trt_sampler.backends.reference.features import top_p_base, top_p_decay
from trt_sampler.features import NAMED


def keep(candidates: Candidates, context: Context) -> Candidates:
    top_p, ids = top_p_decay.current(context), candidates.best_first()
    if top_p >= 1:
        return candidates
    mass = candidates.scaled[ids].exp().cumsum(0)
    total = top_p_base.mass(candidates, context) if context.flags & NAMED["top_p_base"].flag else mass[-1]
    return candidates.only(ids[: 1 + int((mass < top_p * total).sum())])
