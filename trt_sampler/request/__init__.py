"""What callers hold: a request and its outputs."""

from trt_sampler.request.outputs import KeptSet, SequenceOutput
from trt_sampler.request.request import LogitsProcessor, Request

__all__ = ["KeptSet", "LogitsProcessor", "Request", "SequenceOutput"]
