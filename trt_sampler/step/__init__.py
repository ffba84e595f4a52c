"""The contract of a step: its tensors, their checks, and the buffer that holds its outputs."""

from trt_sampler.step.tensors import StepInputs, StepOutputs

__all__ = ["StepInputs", "StepOutputs"]
