"""What a step works on: each slot's record on the device, and the step's own tensors with their checks."""

from trt_sampler.step.table import NoFreeSlots, SlotTable
from trt_sampler.step.tensors import StepInputs, StepOutputs

__all__ = ["NoFreeSlots", "SlotTable", "StepInputs", "StepOutputs"]
