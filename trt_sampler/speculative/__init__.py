"""Speculative decoding on tensors, for drafters that live inside an engine's graph."""

from trt_sampler.speculative.worker import SpecWorkerBase

__all__ = ["SpecWorkerBase"]
