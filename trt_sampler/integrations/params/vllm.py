"""vLLM's `SamplingParams` and `BeamSearchParams`."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features import SETTINGS
from trt_sampler.integrations.params import serving
from trt_sampler.integrations.params.source import Source, Unsupported, always, lookup, unless
from trt_sampler.params import SamplingParams

_READ = (*serving.SAME_NAMES, "beam_width", "length_penalty")
_UNSUPPORTED: Unsupported = {
    **serving.UNSUPPORTED,
    "extra_args": lambda value: not isinstance(value, Mapping) or any(key not in serving.TRANSFERS for key in value),
    "trace_decode_token_ids": always,
    "prompt_logprob_token_ids": always,
    "prompt_logprob_start": unless(0),
}
_UNRELATED = (
    *serving.UNRELATED,
    *("detokenize", "flat_logprobs", "output_kind", "skip_clone", "output_text_buffer_length"),
    *("skip_reading_prefix_cache", "sampling_type"),
)
EXTRA_NAMES = tuple(name for name in SETTINGS if name not in (*serving.SAME_NAMES, *serving.REASONING))
_COLDEST = 1e-2  # vLLM raises a lower temperature to this, unless it is 0


def from_vllm(
    params: Any, *, end_id: int | Sequence[int] | None = None, ignore: Collection[str] = ()
) -> SamplingParams:
    """From vLLM's `SamplingParams` or `BeamSearchParams`. Temperature is 1, and `max_tokens` 16.

    The end tokens and the ids of `bad_words` are taken over where vLLM's engine has already filled them in.
    """
    source = Source(params, ignore)
    source.check_names(*_READ, *_UNSUPPORTED, *_UNRELATED)
    fields = source.read(*_READ)
    bad_ids = fields["bad_token_ids"] = source.get("_bad_words_token_ids")
    source.refuse({name: asks for name, asks in _UNSUPPORTED.items() if not (bad_ids and name == "bad_words")})
    if "max_tokens" not in source.ignored:
        fields["max_tokens"] = lookup(params, "max_tokens", serving.DEFAULT_MAX_TOKENS)  # None is no limit
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(fields.get(name), bool):
            fields[name] = int(fields[name])
    if "beam_width" in fields:
        fields["n"] = checks.integer("beam_width", fields.pop("beam_width"), 1)
        fields = serving.as_beam_search(fields)
    else:
        temperature = checks.real("temperature", fields.get("temperature", 1.0), low=0)
        fields["temperature"] = temperature and max(temperature, _COLDEST)
    end_id = source.get("_eos_token_id") if end_id is None else end_id
    return serving.build(fields, end_id, source.get("_all_stop_token_ids", ()))


def extra_settings(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """The checked fields of `SamplingParams` that vLLM lacks, from its `extra_args`. Other keys are left alone.

    Over HTTP, `vllm_xargs` carries only strings, numbers and flat lists. So a switch may be 0 or 1, and a value that
    is no choice of words may be a string of JSON, as in "[5, [6, 7]]". A wrong value raises a ValueError that names it.
    """
    if extra_args is None:
        return {}
    if not isinstance(extra_args, Mapping):
        raise checks.wrong_type("extra_args", extra_args, "a dict")
    given = {name: value for name in EXTRA_NAMES if (value := _decoded(name, extra_args.get(name))) is not None}
    return {name: SETTINGS[name].check(name, value) for name, value in given.items()}


def _decoded(name: str, value: Any) -> Any:
    flag = SETTINGS[name].flag
    if isinstance(value, str) and not (isinstance(flag, tuple) and value in flag):
        with suppress(ValueError, RecursionError):  # the setting's own check then refuses the string
            value = json.loads(value)
    return bool(value) if flag == "switch" and isinstance(value, int | float) and value in (0, 1) else value
