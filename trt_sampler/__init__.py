"""An exact token sampler for LLM inference. Importing it imports no FlashInfer and touches no GPU."""

from trt_sampler import moved
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request import KeptSet, Request, SequenceOutput
from trt_sampler.sampler import SampleState, TorchSampler
from trt_sampler.state import NoFreeSlots
from trt_sampler.stateless import sample_logits
from trt_sampler.step import StepInputs, StepOutputs

__all__ = [
    "FinishReason",
    "KeptSet",
    "NoFreeSlots",
    "Request",
    "SampleState",
    "SamplingParams",
    "SequenceOutput",
    "StepInputs",
    "StepOutputs",
    "TorchSampler",
    "sample_logits",
]

moved.install()
