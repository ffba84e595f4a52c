"""A line of OpenAI's batch files, as the fields of one of our own lines."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trt_sampler.cli.settings import with_whole_numbers
from trt_sampler.common import checks
from trt_sampler.integrations.params import from_openai
from trt_sampler.params import SamplingParams

# What a server does around the sampler, and the command does not: each with the values that ask for nothing.
_UNSERVED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "suffix": ("",),
    "chat_template_kwargs": ({},),
    "skip_special_tokens": (True,),
}
# What needs the tokenizer, and so is read later: each with its name in our own lines.
_READ_LATER = {"thinking_token_budget": "thinking_token_budget", "dry_sequence_breakers": "dry_breaker"}


def is_request(fields: Mapping[str, Any]) -> bool:
    return "body" in fields or "custom_id" in fields


def translate(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The body's prompt and settings. OpenAI's defaults hold where neither it nor `defaults` has a value."""
    body = _checked_body(fields)
    flagged = {name: defaults[name] for name in ("temperature", "max_tokens") if name in defaults}
    try:
        params = from_openai(flagged | body, ignore=("stop", "response_format", *_READ_LATER, *_UNSERVED))
    except ValueError as error:  # its advice about `ignore` is for programs
        raise ValueError(f"in the body: {str(error).partition('. Name in')[0]}") from error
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
    return own


def _checked_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without its nulls, which stand for unset."""
    if strangers := sorted(fields.keys() - {"custom_id", "method", "url", "body"}):
        raise ValueError(f"{strangers[0]!r} cannot stand beside custom_id and body: settings go into the body")
    if not isinstance(fields.get("body"), dict):
        raise checks.wrong_type("body", fields.get("body"), "an object with a prompt or messages")
    if (url := fields.get("url")) is not None and not str(url).endswith("/completions"):
        raise ValueError(f"url must be /v1/chat/completions or /v1/completions, got {url!r}")
    body = {name: value for name, value in with_whole_numbers(fields["body"]).items() if value is not None}
    for name, harmless in _UNSERVED.items():
        if name in body and body[name] not in harmless:
            raise ValueError(f"the command does not support {name}")
    return body
