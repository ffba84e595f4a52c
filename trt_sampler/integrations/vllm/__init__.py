"""vLLM on this sampler: `--worker-cls trt_sampler.integrations.vllm.Worker`. docs/vllm.md says what it covers.

Every vLLM process imports `front_end`, whichever worker its user chose. So the worker is imported only on demand.
"""

import importlib
from typing import Any

from trt_sampler.integrations.plug_in import VLLM

__all__ = ["Worker", "install"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.worker"), name)
    except ImportError as error:
        if VLLM.installed_version() is None:
            raise
        raise VLLM.refusal(f"an import failed ({error})") from error
