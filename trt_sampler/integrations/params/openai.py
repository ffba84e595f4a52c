"""The body of a chat or completions request, with what vLLM's and SGLang's servers add to it."""

from collections.abc import Collection, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params import serving
from trt_sampler.integrations.params.source import Source, Unsupported, always, lookup, unless, unless_empty
from trt_sampler.params import SamplingParams


def _forces_a_call(choice: Any) -> bool:
    return lookup(lookup(choice, "allowed_tools"), "mode", choice) not in ("auto", "none")


_READ = (*serving.SAME_NAMES, "echo", "top_logprobs", "max_completion_tokens", "use_beam_search", "length_penalty")
_PROMPTS = ("prompt", "prompt_embeds")
_UNSUPPORTED: Unsupported = {
    **serving.UNSUPPORTED,
    "response_format": lambda value: lookup(value, "type") != "text",
    "tool_choice": _forces_a_call,
    "function_call": _forces_a_call,
    **dict.fromkeys(("vllm_xargs", "stop_regex", "custom_logit_processor", "custom_params"), unless_empty),
    "watermark": unless({}, {"enabled": False}),
    "return_sampling_mask": unless(False),
    "sampling_logprobs_mode": always,
}
_UNRELATED = (
    # OpenAI's own
    *("model", "messages", "suffix", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("tools", "functions", "parallel_tool_calls", "prediction", "reasoning_effort", "verbosity", "modalities"),
    *("audio", "moderation", "web_search_options", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    # vLLM's
    *serving.UNRELATED,
    *serving.TRANSFERS,
    *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "documents"),
    *("add_special_tokens", "truncation_side", "include_reasoning", "media_io_kwargs", "mm_processor_kwargs"),
    *("mm_payload", "priority", "request_id", "session_id", "cache_salt", "return_mm_kwargs", "return_prompt_text"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets", "return_weight_versions"),
    # SGLang's
    *("input_ids", "task", "thinking", "separate_reasoning", "stream_reasoning", "no_stop_trim", "lora_path"),
    *("rid", "extra_key", "session_params", "custom_labels", "routed_experts_start_len", "doc_split_options"),
    *("images_config", "video_config", "use_audio_in_video", "max_dynamic_patch", "min_dynamic_patch"),
    *("return_hidden_states", "return_routed_experts", "return_cached_tokens_details", "return_spec_tokens_details"),
    *("return_prompt_token_ids", "return_meta_info", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
    *("return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs_b64"),
    *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"),
)


def from_openai(
    body: Any, *, end_id: int | Sequence[int] | None = None, ignore: Collection[str] = ()
) -> SamplingParams:
    """From a chat or completions request. Temperature is 1, and `max_tokens` 16 for a body with a `prompt`.

    It also takes the extensions of vLLM's and SGLang's servers, such as `top_k`, `min_p` and `min_tokens`.
    """
    source = Source(body, ignore)
    source.check_names(*_READ, *_PROMPTS, *_UNSUPPORTED, *_UNRELATED)
    source.refuse(_UNSUPPORTED)
    # JSON has one kind of number, and servers take 16.0 for 16.
    fields = {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in source.read(*_READ).items()}
    fields.setdefault("temperature", 1.0)
    if source.read(*_PROMPTS):
        fields.setdefault("max_tokens", serving.DEFAULT_MAX_TOKENS)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    fields["logprobs"] = _logprobs(
        fields.get("logprobs"), checks.integer("top_logprobs", fields.pop("top_logprobs", 0))
    )
    if checks.boolean("echo", fields.pop("echo", False)):
        fields.setdefault("prompt_logprobs", fields["logprobs"])
    if checks.boolean("use_beam_search", fields.get("use_beam_search", False)):
        fields = serving.as_beam_search(fields)
    else:
        fields.pop("length_penalty", None)
    return serving.build(fields, end_id)


def _logprobs(logprobs: Any, top_logprobs: int) -> Any:
    """A chat request has a switch and a count, where a completions request has the count alone."""
    if logprobs is True:
        return top_logprobs
    if top_logprobs:
        raise ValueError(f"top_logprobs needs logprobs=true, got logprobs={logprobs!r}")
    return None if logprobs is False else logprobs
