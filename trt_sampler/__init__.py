"""An exact token sampler for LLM inference. Importing it imports no FlashInfer and touches no GPU.

Its names are imported at their first use, so that the command can show its help without waiting for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

_HOMES = ("layout", "params", "step", "request", "stateless", "sampler")  # from the lowest layer up

__all__ = [
    "FinishReason",
    "KeptSet",
    "NoFreeSlots",
    "Request",
    "RowError",
    "SampleState",
    "Sampled",
    "SamplingParams",
    "SequenceOutput",
    "StepInputs",
    "StepOutputs",
    "TorchSampler",
    "sample_logits",
]

if TYPE_CHECKING:
    from trt_sampler.layout import FinishReason, RowError
    from trt_sampler.params import SamplingParams
    from trt_sampler.request import KeptSet, Request, SequenceOutput
    from trt_sampler.sampler import SampleState, TorchSampler
    from trt_sampler.stateless import Sampled, sample_logits
    from trt_sampler.step import NoFreeSlots, StepInputs, StepOutputs
else:

    def __getattr__(name: str) -> object:
        """It finds modules too, so `trt_sampler.sampling_utils` needs no import of its own."""
        if name in __all__:
            homes = (import_module(f"{__name__}.{home}") for home in _HOMES)
            return globals().setdefault(name, next(getattr(home, name) for home in homes if hasattr(home, name)))
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
