"""Keeps the import paths of earlier releases working, for programs and for the class names in their pickles."""

import sys
from importlib import import_module
from types import ModuleType

from trt_sampler import backends, layout, params, sampling_utils
from trt_sampler.request import KeptSet, SequenceOutput
from trt_sampler.request.stored_v1 import Attributes

_MODULES = {
    "checks": "common.checks",
    "constants": "common.constants",
    "drafts": "sampler.drafts",
    "output_buffer": "step.output_buffer",
    "progress": "state.progress",
    "sample_state": "sampler.sample_state",
    "sizing": "state.sizing",
    "step_checks": "step.checks",
    "transfer": "common.transfer",
}


def install() -> None:
    for old, new in _MODULES.items():
        _register(old, import_module(f"trt_sampler.{new}"))
    _make("outputs", KeptSet=KeptSet, SequenceOutput=SequenceOutput, PromptScores=Attributes, TokenScores=Attributes)
    _make("beam_log", BeamLog=Attributes, BeamStep=Attributes, _Tip=Attributes)
    vars(params).update(_Biases=dict)
    vars(layout).update(bitmask_words=layout.bitmask_width)
    vars(sampling_utils).update(load_extension=backends.load_extension, resolve_device=backends.resolve_device)


def _make(old: str, **names: object) -> None:
    module = ModuleType(f"trt_sampler.{old}")
    vars(module).update(names)
    _register(old, module)


def _register(old: str, module: ModuleType) -> None:
    sys.modules[f"trt_sampler.{old}"] = module
    setattr(sys.modules["trt_sampler"], old, module)
