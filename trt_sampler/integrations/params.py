"""`SamplingParams` from other libraries' settings, each with that library's defaults.

Every function takes a mapping, or an object with the same attributes, and imports nothing of its source. A
field that is None is unset. One that cannot be honoured raises a ValueError that names it, unless the caller
deals with it and says so in `ignore`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.params import SamplingParams, logit_bias_from_json

Neutrals = Mapping[str, tuple[Any, ...]]  # for each field that is refused, the values that ask for nothing

_EMPTY: tuple[Any, ...] = ("", [], (), {})
_SHARED_NAMES = (
    *("n", "temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprob_token_ids", "prompt_logprobs"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "max_tokens", "logprobs"),
)

_OPENAI_READ = (*_SHARED_NAMES, "best_of", "echo", "top_logprobs", "max_completion_tokens", "prompt")
_OPENAI_REFUSED: Neutrals = {
    "stop": _EMPTY,
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
}
_OPENAI_UNRELATED = (
    *("model", "messages", "suffix", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("tools", "functions", "parallel_tool_calls", "prediction", "reasoning_effort", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)

_VLLM_READ = (*_SHARED_NAMES, "beam_width", "length_penalty", "_eos_token_id", "_bad_words_token_ids")
_VLLM_REFUSED: Neutrals = {
    "stop": _EMPTY,
    "bad_words": _EMPTY,
    "structured_outputs": (),
    "logits_processors": _EMPTY,
    "extra_args": _EMPTY,
    "watermarking": (False,),
    "thinking_token_budget": (),
    "repetition_detection": (),
    "trace_decode_token_ids": (),
    "prompt_logprob_token_ids": (),
    "prompt_logprob_start": (0,),
}
_VLLM_UNRELATED = (
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("flat_logprobs", "output_kind", "stream_interval", "skip_clone", "output_text_buffer_length"),
    *("skip_reading_prefix_cache", "routed_experts_prompt_start"),
)
_VLLM_COLDEST = 1e-2  # vLLM raises a lower temperature to this, unless it is 0

# What transformers does before the temperature: first those that the kernel has, then those that it lacks.
_PROCESSORS_READ = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "sequence_bias"),
    *("min_length", "min_new_tokens"),
)
_PROCESSORS_REFUSED: Neutrals = {
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "remove_invalid_values": (False,),
    "exponential_decay_length_penalty": (),
    "begin_suppress_tokens": _EMPTY,
}
GENERATION_CONFIG_PROCESSORS = (*_PROCESSORS_READ, *_PROCESSORS_REFUSED, "renormalize_logits")
_CONFIG_READ = (
    *_PROCESSORS_READ,
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "num_return_sequences", "eos_token_id"),
    *("max_length", "max_new_tokens", "num_beams", "length_penalty", "early_stopping"),
)
_CONFIG_REFUSED: Neutrals = {
    **_PROCESSORS_REFUSED,
    "stop_strings": _EMPTY,
    "max_time": (),
    "token_healing": (False,),
    "watermarking_config": (),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "num_beam_groups": (1,),
    "constraints": (),
    "force_words_ids": (),
    "prompt_lookup_num_tokens": (),
    "assistant_early_exit": (),
    "use_mtp": (False,),
}
_SAMPLING_REFUSED: Neutrals = {"typical_p": (1,), "top_h": (), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}
_BEAMS_REFUSED: Neutrals = {"do_sample": (False,), "renormalize_logits": (False,)}
_CONFIG_NEW_TOKENS = 20


def from_openai(
    body: Any, *, end_id: int | Sequence[int] | None = None, ignore: Collection[str] = ()
) -> SamplingParams:
    """From a chat or completions request. Temperature is 1, and `max_tokens` 16 for a body with a `prompt`.

    It also takes the extensions that open servers share, such as `top_k`, `min_p` and `min_tokens`.
    """
    _refuse_unknown(body, (*_OPENAI_READ, *_OPENAI_REFUSED, *_OPENAI_UNRELATED, *ignore))
    _refuse(body, _OPENAI_REFUSED, ignore)
    fields = {"temperature": 1.0, **_read(body, _OPENAI_READ, ignore)}
    if fields.pop("prompt", None) is not None:
        fields.setdefault("max_tokens", 16)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if "top_logprobs" in fields and fields.get("logprobs") is not True:
        raise ValueError(f"top_logprobs needs logprobs=true, got logprobs={fields.get('logprobs')!r}")
    if isinstance(fields.get("logprobs"), bool):
        best = checks.integer("top_logprobs", fields.pop("top_logprobs", 0))
        fields["logprobs"] = best if fields["logprobs"] else None
    if checks.boolean("echo", fields.pop("echo", False)):
        fields.setdefault("prompt_logprobs", fields.get("logprobs"))
    return _build(fields, end_id)


def from_vllm(
    params: Any, *, end_id: int | Sequence[int] | None = None, ignore: Collection[str] = ()
) -> SamplingParams:
    """From vLLM's `SamplingParams` or `BeamSearchParams`. Temperature is 1, and `max_tokens` 16.

    The end token and the ids of `bad_words` are taken over where vLLM's engine has already filled them in.
    """
    _refuse_unknown(params, (*_VLLM_READ, *_VLLM_REFUSED, *_VLLM_UNRELATED, *ignore))
    fields = _read(params, _VLLM_READ, ignore)
    bad_ids = fields["bad_token_ids"] = fields.pop("_bad_words_token_ids", None)
    _refuse(params, _VLLM_REFUSED, (*ignore, "bad_words") if bad_ids else ignore)
    if "max_tokens" not in ignore:
        fields["max_tokens"] = _get(params, "max_tokens", 16)  # here None is a value: no limit
    if fields.get("seed") == -1:
        del fields["seed"]
    for name in ("logprobs", "prompt_logprobs"):
        if fields.get(name) is True:
            fields[name] = 1
    if "beam_width" in fields:
        fields = {"length_penalty": 1.0, **fields, "use_beam_search": True}
        fields["n"] = fields.pop("beam_width")
    else:
        temperature = checks.real("temperature", fields.get("temperature", 1.0), low=0)
        fields["temperature"] = temperature and max(temperature, _VLLM_COLDEST)
    own_end_id = fields.pop("_eos_token_id", None)
    return _build(fields, own_end_id if end_id is None else end_id)


def from_generation_config(config: Any, *, prompt_length: int = 0, ignore: Collection[str] = ()) -> SamplingParams:
    """From a transformers `GenerationConfig`: greedy without `do_sample`, and with it `top_k` is 50.

    `max_length` and `min_length` count the prompt, so they need `prompt_length`. Without any limit, 20 tokens
    are generated. A config may hold entries of the model's own, so unknown ones are let through.
    """
    field = _read(config, _CONFIG_READ, ignore).get
    _refuse(config, _CONFIG_REFUSED, ignore)
    search: dict[str, Any] = {}
    if checks.integer("num_beams", field("num_beams", 1), 1) > 1:
        _refuse(config, _BEAMS_REFUSED, ignore, " with num_beams > 1")
        search = {
            "use_beam_search": True,
            "best_of": field("num_beams"),
            "length_penalty": field("length_penalty", 1.0),
            "early_stopping": field("early_stopping"),
        }
    elif field("do_sample"):
        _refuse(config, _SAMPLING_REFUSED, ignore)
        search = {name: field(name) for name in ("top_p", "min_p")}
        search.update(temperature=field("temperature", 1.0), top_k=field("top_k", 50))

    max_tokens = field("max_new_tokens")
    if max_tokens is None:
        longest = field("max_length", prompt_length + _CONFIG_NEW_TOKENS)
        max_tokens = checks.integer("max_length", longest, prompt_length + 1) - prompt_length
    min_tokens = field("min_new_tokens", max(field("min_length", 0) - prompt_length, 0))
    ends = field("eos_token_id", [])
    ends = [end for end in (ends if isinstance(ends, Sequence) else [ends]) if end >= 0]
    # transformers never bans an end token through bad_words_ids.
    words = [word for word in field("bad_words_ids", []) if len(word) != 1 or word[0] not in ends]
    return SamplingParams(
        **search,
        n=field("num_return_sequences", 1),
        repetition_penalty=field("repetition_penalty"),
        no_repeat_ngram_size=field("no_repeat_ngram_size"),
        logit_bias=_token_biases(field("sequence_bias", [])) or None,
        bad_token_ids=[*words, *field("suppress_tokens", [])] or None,
        min_tokens=min(min_tokens, max_tokens) or None,
        max_tokens=max_tokens,
        end_id=ends or None,
    )


def _build(fields: dict[str, Any], end_id: int | Sequence[int] | None) -> SamplingParams:
    fields["logit_bias"] = logit_bias_from_json(fields.get("logit_bias"))
    return SamplingParams(**fields, end_id=end_id)


def _token_biases(sequence_bias: Any) -> dict[int, float]:
    pairs = sequence_bias.items() if isinstance(sequence_bias, Mapping) else sequence_bias
    for ids, _ in pairs:
        if len(ids) != 1:
            raise ValueError(f"trt_sampler does not support sequence_bias for several tokens, got {ids!r}")
    return {ids[0]: bias for ids, bias in pairs}


def _get(source: Any, name: str, default: Any = None) -> Any:
    return source.get(name, default) if isinstance(source, Mapping) else getattr(source, name, default)


def _read(source: Any, names: Collection[str], ignore: Collection[str]) -> dict[str, Any]:
    """The fields that are set."""
    if source is None or isinstance(source, Sequence):  # such as JSON that was never parsed
        raise checks.wrong_type("the settings", source, "a mapping, or an object with them as attributes")
    return {name: value for name in names if name not in ignore and (value := _get(source, name)) is not None}


def _refuse(source: Any, neutrals: Neutrals, ignore: Collection[str], context: str = "") -> None:
    asked = [
        f"{name}={value!r}"
        for name, harmless in neutrals.items()
        if name not in ignore
        and (value := _get(source, name)) is not None
        and (hasattr(value, "shape") or value not in harmless)  # an array cannot be compared with `in`
    ]
    if asked:
        raise ValueError(f"trt_sampler does not support {', '.join(asked)}{context}")


def _refuse_unknown(source: Any, known: Collection[str]) -> None:
    fields = source.items() if isinstance(source, Mapping) else ()
    unknown = [str(name) for name, value in fields if name not in known and value is not None]
    if unknown := [name for name in unknown if not name.startswith("_")]:
        raise ValueError(f"unknown settings: {', '.join(unknown)}. Name in `ignore` those that you deal with")
