"""Keeps the import paths of earlier releases working, for programs and for the class names in their pickles."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = "trt_sampler."
_MODULES = {
    "checks": "common.checks",
    "constants": "common.constants",
    "drafts": "sampler.drafts",
    "executor.constraints": "text.constraints",
    "executor.text": "text.stream",
    "executor.vocabulary": "text.vocabulary",
    "output_buffer": "step.output_buffer",
    "progress": "step.progress",
    "sample_state": "sampler.sample_state",
    "sizing": "step.sizing",
    "step_checks": "step.checks",
    "transfer": "common.transfer",
}
# Modules that are gone, with the classes that old pickles name in them and that are now read as plain attributes.
_GONE = {"outputs": ("PromptScores", "TokenScores"), "beam_log": ("BeamLog", "BeamStep", "_Tip")}


class _Importer:
    """Finds and loads the old paths, each when it is first imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(_PREFIX)
        is_ours = old != name and (old in _MODULES or old in _GONE)
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_PREFIX)
        if old in _MODULES:
            sys.modules[module.__name__] = import_module(_PREFIX + _MODULES[old])
            return
        from trt_sampler.request import KeptSet, SequenceOutput, stored_v1

        vars(module).update(dict.fromkeys(_GONE[old], stored_v1.Attributes))
        if old == "outputs":
            vars(module).update(KeptSet=KeptSet, SequenceOutput=SequenceOutput)


def install() -> None:
    sys.meta_path.append(_Importer())
