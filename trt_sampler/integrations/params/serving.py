"""What the bodies that OpenAI-compatible servers take share with each other, and with vLLM's settings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.fields import as_ids
from trt_sampler.integrations.params.source import Source, Unsupported, always, lookup, unless, unless_empty
from trt_sampler.params import SamplingParams, logit_bias_from_json

SAME_NAMES = (
    *("n", "best_of", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprob_token_ids", "prompt_logprobs"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "max_tokens", "logprobs"),
    *("thinking_token_budget", "repetition_detection"),
)
_TAGS = ("thinking_start_ids", "thinking_end_ids", "thinking_forced_ids", "thinking_exit_ids")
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
}
UNSUPPORTED_IN_BODIES: Unsupported = {
    "response_format": lambda value: lookup(value, "type") != "text",
    **dict.fromkeys(("tool_choice", "function_call"), lambda choice: _mode(choice) not in ("auto", "none")),
}
# These bear on the prompt, the text or the server, and never on a draw.
UNRELATED_IN_BODIES = (
    *("model", "prompt", "messages", "suffix", "stream", "stream_options", "user", "metadata", "store"),
    *("tools", "functions", "parallel_tool_calls", "prediction", "reasoning_effort", "verbosity", "modalities"),
    *("audio", "moderation", "web_search_options", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
)
UNRELATED = (
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("stream_interval", "routed_experts_prompt_start", "truncate_prompt_tokens"),
)
TRANSFERS = ("kv_transfer_params", "ec_transfer_params")  # they move caches between servers
DEFAULT_MAX_TOKENS = 16


def refuse_strict_tools(source: Source) -> None:
    """A server holds the call of such a tool to its schema, with a grammar."""
    tools = source.get("tools")
    can_be_called = isinstance(tools, Sequence) and _mode(source.get("tool_choice")) != "none"
    if can_be_called and any(lookup(lookup(tool, "function", tool), "strict") is True for tool in tools):
        raise ValueError("trt_sampler does not support tools with strict=true, which needs a grammar")


def _mode(tool_choice: Any) -> Any:
    return lookup(lookup(tool_choice, "allowed_tools"), "mode", tool_choice)


def as_beam_search(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM's search runs to `max_tokens` and ranks by raw logprobs, so a temperature changes nothing."""
    fields = {"length_penalty": 1.0, **fields, "use_beam_search": True, "early_stopping": "never"}
    if checks.real("temperature", fields.get("temperature", 0), low=0):
        del fields["temperature"]
    return fields


def whole(value: Any) -> Any:
    """JSON has one kind of number, and servers take 16.0 for 16."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def thinking(budget: Any, tags: Iterable[Sequence[int] | None]) -> dict[str, Any]:
    """A budget with its tags, in the order of `_TAGS`. Without one they are dropped, as a server always gives them."""
    if budget is None or not unless(-1)(budget):
        return {}
    return {"thinking_token_budget": budget} | {name: ids for name, ids in zip(_TAGS, tags, strict=True) if ids}


def build(
    fields: dict[str, Any],
    end_id: int | Sequence[int] | None,
    tags: Sequence[Sequence[int] | None],
    extra: Mapping[str, Any],
    all_stop_ids: Iterable[int] = (),
) -> SamplingParams:
    """tags:         the ids that `thinking` takes.
    extra:        this sampler's own settings. Their bad words add to the others, and the rest take a field's place.
    all_stop_ids: the stop ids and all of the model's end ids, where vLLM's engine has listed them.
    """
    fields = {**fields, "logit_bias": logit_bias_from_json(fields.get("logit_bias")), "end_id": end_id}
    if fields.get("seed") == -1:
        del fields["seed"]
    extra = dict(extra)
    if any(own_tags := [extra.pop(name, None) for name in _TAGS]):  # a mix of two sets would not fit together
        tags = own_tags
    fields |= thinking(fields.pop("thinking_token_budget", None), tags)
    fields["repetition_detection"] = _repetition(fields.get("repetition_detection"))
    if (bad_words := fields.get("bad_token_ids")) and "bad_token_ids" in extra:
        extra["bad_token_ids"] = (*bad_words, *extra["bad_token_ids"])
    params = SamplingParams(**fields | extra)
    if not (params.ignore_eos and params.min_tokens):
        return params
    # vLLM's min_tokens bans the end tokens even when they end nothing.
    ends = {*as_ids(params.end_id), *all_stop_ids}.difference(params.stop_token_ids or ())
    return replace(params, min_tokens_banned_ids=sorted(ends.union(as_ids(params.min_tokens_banned_ids))) or None)


def _repetition(given: Any) -> Any:
    """In vLLM, a longest pattern of 0 is off, and a shortest of 0 means 1. `SamplingParams` checks the rest."""
    sizes = given if isinstance(given, Mapping) else getattr(given, "__dict__", None)
    if sizes is None:
        return given
    sizes = {name: whole(size) for name, size in sizes.items() if size != 0}
    return sizes if set(sizes).difference(("min_pattern_size", "min_count")) else None
