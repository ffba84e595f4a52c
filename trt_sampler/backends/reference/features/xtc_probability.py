"""Now and then drops the likely tokens, all but the last of them."""

from trt_sampler.backends.reference.context import Candidates, Context
from trt_sampler.layout import Purpose


def keep(candidates: Candidates, context: Context) -> Candidates:
    if not context.noise(Purpose.XTC).uniform() < context.header.xtc_probability:
        return candidates
    likely = int((candidates.logprobs().exp() >= context.header.xtc_threshold).sum())
    return candidates.only(candidates.best_first()[max(likely - 1, 0) :])
