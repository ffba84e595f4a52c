"""The torch reference: what every kernel must compute, written for reading."""

from trt_sampler.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
