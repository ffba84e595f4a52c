"""The body of a chat or completions request, with what the servers of vLLM, SGLang and llama.cpp add to it."""

from collections.abc import Collection, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params import llama_cpp, serving, sglang
from trt_sampler.integrations.params.extra_args import only_extra_settings
from trt_sampler.integrations.params.source import Source, Unsupported, always, unless, unless_empty
from trt_sampler.params import SamplingParams, Words

_READ = (*serving.SAME_NAMES, "echo", "top_logprobs", "max_completion_tokens", "use_beam_search", "length_penalty")
_UNSUPPORTED: Unsupported = {
    **serving.UNSUPPORTED,
    **serving.UNSUPPORTED_IN_BODIES,
    **sglang.UNSUPPORTED,
    "custom_logit_processor": unless_empty,
    "return_sampling_mask": unless(False),
    "sampling_logprobs_mode": always,
}
UNRELATED = (  # it passes over these keys, which bear on the prompt, the text or the server
    *serving.UNRELATED_IN_BODIES,
    *llama_cpp.UNRELATED,
    # vLLM's
    *serving.UNRELATED,
    *serving.TRANSFERS,
    *("prompt_embeds", "chat_template", "documents"),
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
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "disagg_prefill_dp_rank"),
)


def from_openai(
    body: Any,
    *,
    end_id: int | Sequence[int] | None = None,
    dry_breaker_ids: Words | None = None,
    thinking_start_ids: Sequence[int] | None = None,
    thinking_end_ids: Sequence[int] | None = None,
    thinking_forced_ids: Sequence[int] | None = None,
    thinking_exit_ids: Sequence[int] | None = None,
    ignore: Collection[str] = (),
) -> SamplingParams:
    """From a chat or completions request. Temperature is 1, and `max_tokens` 16 for a body with a `prompt`.

    It also takes the extensions of the servers of vLLM, SGLang and llama.cpp, such as `top_k`, `min_tokens` and
    `dry_multiplier`, which act in this sampler's order. The breakers and tags count only where a body needs them.
    """
    source = Source(body, ignore)
    source.check_names(*_READ, *llama_cpp.EXTENSIONS, "vllm_xargs", *_UNSUPPORTED, *UNRELATED)
    source.refuse(_UNSUPPORTED)
    serving.refuse_strict_tools(source)
    extra = only_extra_settings(source, "vllm_xargs")
    fields = {name: serving.whole(value) for name, value in source.read(*_READ).items()}
    if fields.get("repetition_penalty", 1) != 1:
        source.refuse({"repeat_penalty": unless(fields["repetition_penalty"])}, " beside another repetition_penalty")
    fields |= llama_cpp.extensions(source)
    if (fields | extra).get("dry_multiplier") and "dry_breaker_ids" not in extra:
        fields["dry_breaker_ids"] = llama_cpp.breakers(source, dry_breaker_ids)
    fields.setdefault("temperature", 1.0)
    if source.read("prompt", "prompt_embeds"):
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
    tags = thinking_start_ids, thinking_end_ids, thinking_forced_ids, thinking_exit_ids
    return serving.build(fields, end_id, tags, extra)


def _logprobs(logprobs: Any, top_logprobs: int) -> Any:
    """A chat request has a switch and a count, where a completions request has the count alone."""
    if logprobs is True:
        return top_logprobs
    if top_logprobs:
        raise ValueError(f"top_logprobs needs logprobs=true, got logprobs={checks.shown(logprobs)}")
    return None if logprobs is False else logprobs
