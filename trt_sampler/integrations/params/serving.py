"""What vLLM's settings share with the bodies that OpenAI-compatible servers take."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params.source import Unsupported, always, lookup, unless, unless_empty
from trt_sampler.params import SamplingParams, as_ids, logit_bias_from_json

SAME_NAMES = (
    *("n", "best_of", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprob_token_ids", "prompt_logprobs"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "max_tokens", "logprobs"),
)
REASONING = ("thinking_token_budget", "repetition_detection")
_GRAMMARS = (
    *("structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"),
    *("guided_decoding", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
UNSUPPORTED: Unsupported = {
    "stop": unless_empty,
    "bad_words": unless_empty,
    **dict.fromkeys(_GRAMMARS, always),
    "logits_processors": unless_empty,
    "watermarking": unless(False),
    "thinking_token_budget": unless(-1),
    "repetition_detection": lambda value: lookup(value, "max_pattern_size", 0) != 0,
}
UNRELATED = (
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("stream_interval", "routed_experts_prompt_start", "truncate_prompt_tokens"),
)
TRANSFERS = ("kv_transfer_params", "ec_transfer_params")  # they move caches between servers
DEFAULT_MAX_TOKENS = 16


def as_beam_search(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM's search runs to `max_tokens` and ranks by raw logprobs, so a temperature changes nothing."""
    fields = {"length_penalty": 1.0, **fields, "use_beam_search": True, "early_stopping": "never"}
    if checks.real("temperature", fields.get("temperature", 0), low=0):
        del fields["temperature"]
    return fields


def build(
    fields: dict[str, Any], end_id: int | Sequence[int] | None, all_stop_ids: Iterable[int] = ()
) -> SamplingParams:
    """all_stop_ids: the stop ids and all of the model's end ids, where vLLM's engine has listed them."""
    fields = {**fields, "logit_bias": logit_bias_from_json(fields.get("logit_bias")), "end_id": end_id}
    if fields.get("seed") == -1:
        del fields["seed"]
    params = SamplingParams(**fields)
    if not (params.ignore_eos and params.min_tokens):
        return params
    # vLLM's min_tokens bans the end tokens even when they end nothing.
    ends = {*as_ids(params.end_id), *all_stop_ids}.difference(params.stop_token_ids or ())
    return replace(params, min_tokens_banned_ids=sorted(ends) or None)
