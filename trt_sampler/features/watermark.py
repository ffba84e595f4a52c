"""Keys the race's noise by a secret and the latest tokens, so that `trt_sampler.watermark.detect` can find it."""

import ctypes
from functools import partial
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_WATERMARK_CONTEXT
from trt_sampler.features.feature import INT, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


def _key(name: str, value: Any) -> int:
    try:
        return checks.seed(name, value)
    except ValueError:  # a mistyped key is still a secret
        raise checks.WrongType(f"{name} must be an integer of at most 64 bits") from None


class Watermark(Feature):
    stage = Stage.DRAW
    settings = (
        Setting("watermark_key", _key, "int", "mark the text with this secret of 64 bits", with_beams=()),
        Setting(
            "watermark_context",
            partial(checks.integer, low=1, high=MAX_WATERMARK_CONTEXT),
            "int",
            "how many earlier tokens each token's mark depends on (default: 4)",
            qualifies=("watermark_key",),
        ),
    )
    parameters = (("watermark_key", ctypes.c_uint64), ("watermark_context", INT))
    in_engines = True

    def check(self, params: Params) -> None:
        if params.watermark_key is not None and params.greedy and not params.use_beam_search:
            raise ValueError("watermark_key needs a draw to mark, and this request is greedy: set a temperature")

    def encode(self, params: Params, record: Record) -> bool:
        if params.watermark_key is None:
            return False
        record.header.watermark_key = params.watermark_key % 2**64
        record.header.watermark_context = params.watermark_context
        return True
