"""vLLM's `SamplingParams` and `BeamSearchParams`."""

from collections.abc import Collection, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params import serving
from trt_sampler.integrations.params.extra_args import only_extra_settings
from trt_sampler.integrations.params.source import Source, Unsupported, always, lookup, unless
from trt_sampler.params import SamplingParams

_READ = (*serving.SAME_NAMES, "beam_width", "length_penalty")
_UNSUPPORTED: Unsupported = {
    **serving.UNSUPPORTED,
    "prompt_logprob_token_ids": always,
    "prompt_logprob_start": unless(0),
}
_UNRELATED = (
    *serving.UNRELATED,
    *("detokenize", "flat_logprobs", "output_kind", "skip_clone", "output_text_buffer_length"),
    *("skip_reading_prefix_cache", "sampling_type"),
)
_COLDEST = 1e-2  # vLLM raises a lower temperature to this, unless it is 0


def from_vllm(
    params: Any,
    *,
    end_id: int | Sequence[int] | None = None,
    thinking_start_ids: Sequence[int] | None = None,
    thinking_end_ids: Sequence[int] | None = None,
    thinking_forced_ids: Sequence[int] | None = None,
    thinking_exit_ids: Sequence[int] | None = None,
    ignore: Collection[str] = (),
) -> SamplingParams:
    """From vLLM's `SamplingParams` or `BeamSearchParams`. Temperature is 1, and `max_tokens` 16.

    The end tokens and the ids of `bad_words` are taken over where vLLM's engine has already filled them in.
    vLLM keeps the thinking tags in its reasoning config, so give their ids. They count only with a budget.
    """
    source = Source(params, ignore)
    source.check_names(*_READ, "extra_args", "trace_decode_token_ids", *_UNSUPPORTED, *_UNRELATED)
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
    all_stop_ids = source.get("_all_stop_token_ids", ())
    if (trace := source.get("trace_decode_token_ids")) is not None:
        fields |= _replay(checks.some_integers("trace_decode_token_ids", trace), fields.get("max_tokens"))
    tags = thinking_start_ids, thinking_end_ids, thinking_forced_ids, thinking_exit_ids
    return serving.build(fields, end_id, tags, only_extra_settings(source, "extra_args"), all_stop_ids)


def _replay(trace: Sequence[int], max_tokens: Any) -> dict[str, Any]:
    """vLLM's engine ends a replay with its last token, and lets no token stop it."""
    most = len(trace) if max_tokens is None else min(checks.integer("max_tokens", max_tokens, 0, 2**63 - 1), len(trace))
    return {"forced_token_ids": trace, "max_tokens": most, "min_tokens": 0, "ignore_eos": True, "stop_token_ids": ()}
