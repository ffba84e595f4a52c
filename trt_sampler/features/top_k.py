"""Keeps the best k tokens."""

from functools import partial

from trt_sampler.common import checks
from trt_sampler.features.feature import INT, Setting, Stage, Use, Warper


class TopK(Warper):
    stage = Stage.FILTER
    settings = (
        Setting(
            "top_k",
            partial(checks.integer, low=-1, high=2**63 - 1),
            "int",
            "keep the best N tokens",
            with_beams=(0, -1),
        ),
    )
    parameters = (("top_k", INT),)
    off = 0
    routable = suits_shards = True

    def use(self, value: float, vocab_size: int) -> int:
        return Use.GREEDY if value == 1 else 1 < value < vocab_size

    def rounded(self, value: float) -> float:
        return min(value, checks.INT32_MAX)
