"""A line of OpenAI's batch files, as the fields of one of our own lines."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trt_sampler.cli.request import with_whole_numbers
from trt_sampler.common import checks
from trt_sampler.integrations.openai_api import check_served
from trt_sampler.integrations.params import from_openai
from trt_sampler.integrations.params.extra_args import only_extra_settings
from trt_sampler.integrations.params.source import Source
from trt_sampler.params import SamplingParams

# What needs the tokenizer, and so is read later: each with its name in our own lines.
_READ_LATER = {"thinking_token_budget": "thinking_token_budget", "dry_sequence_breakers": "dry_breaker"}


def translate(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The body's prompt and settings. OpenAI's defaults hold where neither it nor `defaults` has a value."""
    body = _checked_body(fields)
    flagged = {name: defaults[name] for name in ("temperature", "max_tokens") if name in defaults}
    try:
        params = from_openai(flagged | body, ignore=("stop", "response_format", "vllm_xargs", *_READ_LATER))
        extra = only_extra_settings(Source(body, ()), "vllm_xargs")  # its tags may need the budget of a flag
    except ValueError as error:  # its advice about `ignore` is for programs
        raise ValueError(f"in the body: {checks.one_line(str(error).partition('. Name in')[0])}") from error
    own = {
        field.name: getattr(params, field.name)
        for field in dataclasses.fields(SamplingParams)
        if field.name in body or getattr(params, field.name) != field.default
    }
    own |= {name: body[name] for name in ("prompt", "messages") if name in body}
    own |= {ours: body[theirs] for theirs, ours in _READ_LATER.items() if theirs in body}
    if own.get("thinking_token_budget") == -1:  # vLLM's "no budget"
        own["thinking_token_budget"] = None
    if "stop" in body:
        own["stop"] = body["stop"] or None
    if "response_format" in body:
        own["json_schema"] = None if body["response_format"] == {"type": "text"} else body["response_format"]
    if body.get("echo") and params.logprobs is None and defaults.get("logprobs") is not None:
        own.setdefault("prompt_logprobs", defaults["logprobs"])
    return own | extra


def _checked_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without its nulls, which stand for unset."""
    if strangers := sorted(fields.keys() - {"custom_id", "method", "url", "body"}):
        raise ValueError(
            f"{checks.shown(strangers[0])} cannot stand beside custom_id and body: settings go into the body"
        )
    if not isinstance(fields.get("body"), dict):
        raise ValueError("body must be an object with a prompt or messages")  # as a string, it may hold a secret
    if (url := fields.get("url")) is not None and not str(url).endswith("/completions"):
        raise ValueError(f"url must be /v1/chat/completions or /v1/completions, got {checks.shown(url)}")
    body = {name: value for name, value in with_whole_numbers(fields["body"]).items() if value is not None}
    check_served(body)
    return body
