"""This sampler's own settings, as vLLM carries them in `extra_args` and its server in `vllm_xargs`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features import SETTINGS
from trt_sampler.integrations.params import serving
from trt_sampler.integrations.params.source import Source, wrong_container
from trt_sampler.params import SamplingParams

EXTRA_NAMES = tuple(name for name in SETTINGS if name not in serving.SAME_NAMES)


def extra_settings(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """The checked fields of `SamplingParams` that vLLM lacks, from its `extra_args`. Other keys are left alone.

    Over HTTP, `vllm_xargs` carries only strings, numbers and flat lists. So a switch may be 0 or 1, and a value that
    is no choice of words may be a string of JSON, as in "[5, [6, 7]]". A wrong value raises a ValueError that names it.
    """
    if extra_args is None:
        return {}
    if not isinstance(extra_args, Mapping):
        raise wrong_container("extra_args", extra_args, "a dict")
    given = {name: value for name in EXTRA_NAMES if (value := _decoded(name, extra_args.get(name))) is not None}
    return {name: SETTINGS[name].check(name, value) for name, value in given.items()}


def _decoded(name: str, value: Any) -> Any:
    flag = SETTINGS[name].flag
    if isinstance(value, str) and not (isinstance(flag, tuple) and value in flag):
        with suppress(ValueError, RecursionError):  # the setting's own check then refuses the string
            value = json.loads(value)
    is_switch = isinstance(getattr(SamplingParams, name), bool)
    return bool(value) if is_switch and isinstance(value, int | float) and value in (0, 1) else value


def only_extra_settings(source: Source, name: str) -> dict[str, Any]:
    """Refuses the other keys, which may ask another plug-in for anything. It shows no value, as one may be secret."""
    given = source.get(name) or {}
    if not isinstance(given, Mapping):
        raise wrong_container(name, given, "a dict")
    if others := [key for key in given if key not in (*EXTRA_NAMES, *serving.TRANSFERS)]:
        raise ValueError(f"trt_sampler does not support {name}={{{checks.shown(others[0])}: ...}}")
    return extra_settings(given)
