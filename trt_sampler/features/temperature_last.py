"""Makes the filters see the untempered row, so that only the draw is tempered."""

from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.feature import INT, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class TemperatureLast(Feature):
    stage = Stage.FILTER
    settings = (
        Setting(
            "temperature_last",
            checks.boolean,
            "switch",
            "apply the temperature after the filters",
            qualifies=("temperature",),
        ),
    )
    parameters = (("temperature_last", INT),)
    from_tensors = True

    def encode(self, params: Params, record: Record) -> bool:
        if not (params.temperature_last and record.draws):
            return False
        record.header.temperature_last = True
        return record.header.temperature != 1

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.temperature_last != 0 and header.temperature != 1
