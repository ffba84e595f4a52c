"""What top-p's mass is a share of. It keeps all tokens itself."""

from torch import Tensor

from trt_sampler.backends.reference.context import Candidates, Context, best_first
from trt_sampler.features import Flag
from trt_sampler.layout import MassBase


def keep(candidates: Candidates, context: Context) -> Candidates:
    return candidates


def mass(candidates: Candidates, context: Context) -> Tensor:
    scaled = candidates.scaled
    if context.header.top_p_base == MassBase.TOP_K and context.flags & Flag.TOP_K:
        scaled = scaled[best_first(candidates.row, context.header.top_k)]
    return scaled.exp().sum()
