"""The step loop: `TorchSampler`, the tensor-level core under it, and the batches that pass between them."""

from trt_sampler.sampler.pending_step import SampleState
from trt_sampler.sampler.sampler import SamplerWithoutWarmUp, TorchSampler

__all__ = ["SampleState", "SamplerWithoutWarmUp", "TorchSampler"]
