"""Speculative decoding on tensors, for drafters that live inside an engine's graph."""

from trt_sampler.speculative.worker import DISABLE_TEMP_VAL, SpecWorkerBase

__all__ = ["DISABLE_TEMP_VAL", "SpecWorkerBase"]
