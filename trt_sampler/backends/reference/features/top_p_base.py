"""What top-p's mass is a share of. It keeps all tokens itself."""

from torch import Tensor

from trt_sampler.backends.reference.context import Candidates, Context
from trt_sampler.backends.reference.features import top_n_sigma
from trt_sampler.features import NAMED, Flag
from trt_sampler.layout import MassBase


def keep(candidates: Candidates, context: Context) -> Candidates:
    return candidates


def mass(candidates: Candidates, context: Context) -> Tensor:
    """What top-k left is taken without min-p, which the libraries that go by it apply later."""
    base = candidates.only(candidates.row.isfinite().nonzero()[:, 0])
    if context.header.top_p_base == MassBase.TOP_K:
        if context.flags & NAMED["top_n_sigma"].flag:
            base = top_n_sigma.keep(base, context)
        if context.flags & Flag.TOP_K:
            base = base.only(base.best_first(context.header.top_k))
    return base.scaled[base.ids].exp().sum()
