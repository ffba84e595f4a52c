"""Marks a request that has logits processors, so that a row which lacks their result fails."""

from trt_sampler.features.feature import Feature, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class Processors(Feature):
    stage = Stage.PROCESS
    parameters = ()

    def encode(self, params: Params, record: Record) -> bool:
        return record.has_processors
