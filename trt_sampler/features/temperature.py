"""The temperature and the seed. A row that does not have this feature's flag is greedy."""

from functools import partial
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD, MAX_TEMPERATURE
from trt_sampler.features.feature import FLOAT, Setting, Stage, Use, Warper, fp32
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record

_COLDEST = fp32(GREEDY_TEMPERATURE_THRESHOLD)


class Temperature(Warper):
    stage = Stage.TEMPERATURE
    settings = (
        Setting(
            "temperature",
            partial(checks.real, low=0, high=MAX_TEMPERATURE),
            "float",
            "divide the logits by X; with no temperature and no filter, decoding is greedy",
            with_beams=(0, 1),
        ),
        Setting("seed", checks.seed, "int", "make the draws repeatable", qualifies=("the draw",)),
    )
    parameters = (("temperature", FLOAT),)
    off = 1.0
    routable = True

    def use(self, value: float, vocab_size: int) -> int:
        return Use.ON if fp32(value) >= _COLDEST else Use.GREEDY

    def encode(self, params: Params, record: Record) -> bool:
        if record.draws:  # otherwise the parameter stays 0
            record.header.temperature = params.temperature or self.off
        return record.draws

    def settle(self, header: Any, vocab_size: int) -> int:
        header.temperature = min(header.temperature, MAX_TEMPERATURE)
        return super().settle(header, vocab_size)
