"""Keeps the import paths of earlier releases working, for programs and for the class names in their pickles."""

import sys
from importlib import import_module

_NOW_AT = {
    "beam_log": "request.beam_log",
    "checks": "common.checks",
    "constants": "common.constants",
    "outputs": "request.outputs",
    "sample_state": "sampler.sample_state",
    "sizing": "state.sizing",
    "transfer": "common.transfer",
}


def install() -> None:
    package = sys.modules["trt_sampler"]
    for old, new in _NOW_AT.items():
        sys.modules[f"trt_sampler.{old}"] = module = import_module(f"trt_sampler.{new}")
        setattr(package, old, module)
