"""How many sequences a request has, and how long they may grow. The slot table sees to both."""

from functools import partial

from trt_sampler.common import checks
from trt_sampler.features.feature import Feature, Setting, Stage
from trt_sampler.features.fields import Params

_positive = partial(checks.integer, low=1)


class Samples(Feature):
    stage = Stage.RESULTS
    settings = (
        Setting("max_tokens", partial(checks.integer, high=2**63 - 1), "int", "end after N tokens"),
        Setting("n", _positive, "int", "return N samples, or the best N beams"),
        Setting("best_of", _positive, "int", "draw N samples, and return the likeliest"),
    )

    def check(self, params: Params) -> None:
        if params.best_of is not None and params.best_of < params.n:
            raise ValueError(f"best_of must be at least n={params.n}, got {params.best_of}")
