"""What callers hold: a request and its outputs."""

from trt_sampler.request import stored_v1
from trt_sampler.request.outputs import KeptSet, SequenceOutput
from trt_sampler.request.request import Request
from trt_sampler.request.state import LogitsProcessor

__all__ = ["KeptSet", "LogitsProcessor", "Request", "SequenceOutput"]

stored_v1.register_modules(SequenceOutput)
