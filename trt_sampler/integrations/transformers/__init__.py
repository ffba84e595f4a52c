"""transformers on this sampler: `model.generate(..., custom_generate=generate)`."""

from trt_sampler.integrations.transformers.entry import generate

__all__ = ["generate"]
