"""OpenAI's API around the sampler: the keys of a body that a plain server cannot serve, and the parts of an answer."""

from collections.abc import Mapping
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params.openai import UNRELATED
from trt_sampler.layout import FinishReason
from trt_sampler.text import Completion, Vocabulary

# Every server reads the first two. The others change no answer, or only together with a key that is refused.
_HARMLESS = (
    *("messages", "prompt"),
    *("model", "stream", "stream_options", "stream_interval", "stream_reasoning", "separate_reasoning"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "priority", "prediction"),
    *("request_id", "session_id", "rid", "custom_labels", "kv_transfer_params", "ec_transfer_params"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt", "extra_key"),
    *("parallel_tool_calls", "truncation_side", "media_io_kwargs", "mm_processor_kwargs"),
)
# Any other key asks for nothing if it is false or empty, or for these if it has this value.
_DEFAULTS = {
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), True),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
    "modalities": ["text"],
    "verbosity": "medium",
}
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for a token that has no chance


def check_served(body: Mapping[str, Any]) -> None:
    """Raises ValueError for the keys that change an answer outside the sampler, such as `tools` or `chat_template`.

    `from_openai` passes over them, since they are the server's work. This is for a server that does none of that work.
    """
    is_chat = checks.instance("the body", body, dict).get("messages") is not None
    defaults = _DEFAULTS | ({} if is_chat else {"add_special_tokens": True})
    asked = [
        name
        for name in (*UNRELATED, *["echo"] * is_chat)
        if name not in _HARMLESS
        and (value := body.get(name)) is not None
        and (value != defaults[name] if name in defaults else value or name == "web_search_options")
    ]
    if asked:
        raise ValueError(f"trt_sampler does not support {', '.join(asked)} in a body")


def finish_reason(completion: Completion) -> str | None:
    """OpenAI has no reason for a loop, and its clients refuse an unknown one. "length" says that the answer was cut."""
    if completion.finish_reason is None:
        return None
    return "length" if completion.finish_reason in (FinishReason.LENGTH, FinishReason.REPETITION) else "stop"


def token_logprob(vocabulary: Vocabulary, token: int, logprob: float) -> dict[str, Any]:
    piece = vocabulary.special_tokens.get(token, vocabulary.pieces[token])
    return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": max(logprob, _IMPOSSIBLE)}


def chat_logprobs(vocabulary: Vocabulary, completion: Completion, count: int | None) -> dict[str, Any] | None:
    """The `logprobs` of a chat's choice or chunk, where `count` is the request's `logprobs`."""
    if count is None:
        return None
    content = [
        token_logprob(vocabulary, token, top[token])
        | {"top_logprobs": [token_logprob(vocabulary, *pair) for pair in top.items()][:count]}
        for token, top in zip(completion.token_ids, completion.top_logprobs or (), strict=True)
    ]
    return {"content": content}
