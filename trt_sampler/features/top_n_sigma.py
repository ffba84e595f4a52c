"""Keeps the logits within n standard deviations of the best."""

from functools import partial

from trt_sampler.common import checks
from trt_sampler.features.feature import FLOAT, Setting, Stage, Warper


class TopNSigma(Warper):
    stage = Stage.FILTER
    settings = (
        Setting(
            "top_n_sigma",
            partial(checks.real, low=0),
            "float",
            "keep logits within X standard deviations of the best",
            with_beams=(),
        ),
    )
    parameters = (("top_n_sigma", FLOAT),)
    off = -1.0

    def use(self, value: float, vocab_size: int) -> int:
        return value >= 0
