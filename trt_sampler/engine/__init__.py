"""`EngineSampler`: one launch a step, for an engine that keeps its own slots, settings, history and counts.

The vLLM and SGLang plug-ins stand on it, and docs/own-state.md shows how another engine can.
"""

from trt_sampler.engine.extras import EXTRA_SETTINGS, Extras
from trt_sampler.engine.sampler import Binding, EngineSampler
from trt_sampler.engine.state import EngineState
from trt_sampler.step.engine_tensors import ChainDrafts, EngineOutputs, TreeDrafts

__all__ = [
    "EXTRA_SETTINGS",
    "Binding",
    "ChainDrafts",
    "EngineOutputs",
    "EngineSampler",
    "EngineState",
    "Extras",
    "TreeDrafts",
]
