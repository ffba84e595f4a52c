"""`--sampling-backend trt_sampler` for SGLang: see docs/sglang.md.

Once the package is installed, every SGLang process calls `register`, whichever backend its user chose. So this module
does no more than name the backend and watch for a configuration that asks for it.
"""

from contextlib import suppress
from typing import Any

from trt_sampler.integrations.plug_in import SGLANG, UnsupportedEngine

__all__ = ["BACKEND", "register"]

BACKEND = "trt_sampler"
_PUBLISH = {"publish": ("server_args", "role", "hf_config", "ranks")}


def register() -> None:
    """The `sglang.srt.plugins` entry point.

    SGLang only logs what this raises, so the checks wait until a process publishes its configuration. An error there
    stops the engine. In a release that lacks these members it does nothing, and SGLang refuses the backend's name.
    """
    with suppress(ImportError, UnsupportedEngine):
        from sglang.srt import runtime_context
        from sglang.srt.arg_groups.choices import SAMPLING_BACKEND_CHOICES
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        SGLANG.require_signatures(runtime_context, _PUBLISH)
        HookRegistry.register("sglang.srt.runtime_context.publish", _after_publish, HookType.AFTER)
        SAMPLING_BACKEND_CHOICES.add(BACKEND)


def _after_publish(context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    # `server_args` still holds what the user asked for, even where SGLang has resolved the backend to another.
    if getattr(server_args, "sampling_backend", None) == BACKEND and role in ("tokenizer", "scheduler"):
        from trt_sampler.integrations.sglang.start_up import activate

        activate(context, BACKEND)
