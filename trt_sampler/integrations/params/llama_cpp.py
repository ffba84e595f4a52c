"""The body of a request to llama.cpp's server."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.fields import as_ids
from trt_sampler.integrations.params import llama_cpp_chain, serving
from trt_sampler.integrations.params.source import Source, Unsupported, always, pairs, unless, unless_empty
from trt_sampler.params import SamplingParams, Words, logit_bias_from_json

# Its settings that other servers lack.
EXTENSIONS = (
    *("top_n_sigma", "typical_p", "xtc_probability", "xtc_threshold", "repeat_penalty", "repeat_last_n"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_DEFAULT_WINDOW = 64
_DEFAULT_BREAKERS = ["\n", ":", '"', "*"]
_RANDOM_SEEDS = (-1, 2**32 - 1)
# Each has several names, of which the first that is set counts.
_LIMIT = ("n_predict", "max_completion_tokens", "max_tokens")
_SAMPLES = ("n_cmpl", "n")
_BUDGET = ("reasoning_budget_tokens", "thinking_budget_tokens")
_READ = (
    *(*EXTENSIONS, *_DEFAULTS, *_LIMIT, *_SAMPLES, *_BUDGET, "presence_penalty", "frequency_penalty", "seed"),
    *("logit_bias", "ignore_eos", "n_probs", "logprobs", "top_logprobs", "post_sampling_probs"),
    *("samplers", "min_keep", "adaptive_target", "reasoning_budget_message"),
)
_UNSUPPORTED: Unsupported = {
    **serving.UNSUPPORTED_IN_BODIES,
    **dict.fromkeys(("stop", "grammar"), unless_empty),
    "json_schema": always,
    "mirostat": unless(0),
    "dynatemp_range": lambda value: checks.real("dynatemp_range", value) > 0,
    "n_indent": unless(0),
    "t_max_predict_ms": unless(0, -1),
}
UNRELATED = (  # its own keys that bear on the prompt, the text or the server
    *("cache_prompt", "n_cache_reuse", "n_keep", "n_discard", "id_slot", "lora", "backend_sampling", "verbose"),
    *("return_tokens", "return_progress", "response_fields", "timings_per_token", "sse_ping_interval"),
    *("reasoning_format", "reasoning_in_content", "reasoning_control", "generation_prompt"),
    *("chat_format", "chat_parser", "parse_tool_calls"),
)
_INERT = (
    # They qualify what is refused, or what the caller gives as ids.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "adaptive_decay"),
    *("grammar_lazy", "grammar_triggers", "grammar_type", "preserved_tokens"),
    *("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"),
    # Clients still send them, and the server no longer reads them.
    *("tfs_z", "penalize_nl", "t_max_prompt_ms"),
    *(f"speculative.{name}" for name in ("type", "types", "n_max", "n_min", "p_min")),
)


def from_llama_cpp(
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
    """From a request to llama.cpp's server. Temperature is 0.8, `top_k` 40, `top_p` 0.95 and `min_p` 0.05.

    The kept set is that of llama.cpp's chain of samplers, and a chain that has no equal here is refused. llama.cpp
    takes DRY's breakers and the thinking tags as text, so give their ids. They count only where a body needs them.
    """
    source = Source(body, ignore)
    source.check_names(*_READ, *_UNSUPPORTED, *_INERT, *UNRELATED, *serving.UNRELATED_IN_BODIES, "echo")
    source.refuse(_UNSUPPORTED)
    serving.refuse_strict_tools(source)
    numbers = {name: source.get(name, default) for name, default in _DEFAULTS.items()}
    chain = {
        "temperature": max(checks.real("temperature", numbers["temperature"]), 0),
        "top_k": max(_whole("top_k", numbers["top_k"]), 0),
        **{name: _fraction(name, numbers[name]) for name in ("top_p", "min_p")},
        **source.read("presence_penalty", "frequency_penalty"),
        **dict.fromkeys(("penalty_last_n", "dry_penalty_last_n"), _DEFAULT_WINDOW),
        **extensions(source),
    }
    fields = llama_cpp_chain.arranged(chain, source)
    if "dry_multiplier" in fields:
        fields["dry_breaker_ids"] = breakers(source, dry_breaker_ids, _DEFAULT_BREAKERS)
    if (budget := _count(source, _BUDGET)) is not None:
        if thinking_forced_ids is None:
            source.refuse({"reasoning_budget_message": unless_empty}, " without thinking_forced_ids")
        tags = thinking_start_ids, thinking_end_ids, thinking_forced_ids, thinking_exit_ids
        fields |= serving.thinking(budget, tags)
    seed = _whole("seed", source.get("seed", -1))
    return SamplingParams(
        **fields,
        **_scores(source),
        n=next((_whole(name, value, 1) for name, value in source.read(*_SAMPLES).items()), 1),
        seed=None if seed in _RANDOM_SEEDS else seed,
        max_tokens=_count(source, _LIMIT),
        logit_bias=_biases(source, end_id) or None,
        end_id=end_id,
    )


def extensions(source: Source) -> dict[str, Any]:
    """The fields of `SamplingParams` for those of `EXTENSIONS` that are set, apart from DRY's breakers."""
    fields = source.read("dry_multiplier") | source.renamed({"repeat_penalty": "repetition_penalty"})
    for name, value in source.read("typical_p", "xtc_probability", "xtc_threshold").items():
        fields[name] = _fraction(name, value)
    if (deviations := checks.real("top_n_sigma", source.get("top_n_sigma", 0))) > 0:  # 0 is off there, and not here
        fields["top_n_sigma"] = deviations
    if (base := checks.real("dry_base", source.get("dry_base", 0))) >= 1:  # a lower one means the default
        fields["dry_base"] = base
    if (length := source.get("dry_allowed_length")) is not None:
        fields["dry_allowed_length"] = _whole("dry_allowed_length", length)
    for theirs, ours in (("repeat_last_n", "penalty_last_n"), ("dry_penalty_last_n", "dry_penalty_last_n")):
        if (window := source.get(theirs)) is not None:
            fields[ours] = None if _whole(theirs, window, -1) == -1 else int(window)
    return fields


def breakers(source: Source, ids: Words | None, default: Sequence[str] = ()) -> Words | None:
    """DRY's breakers, which only the caller can turn from strings into ids."""
    strings = () if "dry_sequence_breakers" in source.ignored else source.get("dry_sequence_breakers", default)
    if strings and ids is None:
        raise ValueError(
            f"dry_sequence_breakers={checks.shown(strings)} needs a tokenizer: give their ids as dry_breaker_ids"
        )
    return ids


def _whole(name: str, value: Any, low: int = -(2**63)) -> int:
    return checks.integer(name, serving.whole(value), low, 2**63 - 1)


def _fraction(name: str, value: Any) -> float:
    """In llama.cpp, a value outside 0 to 1 acts as the nearer of the two."""
    return min(max(checks.real(name, value), 0), 1)


def _count(source: Source, names: Sequence[str]) -> int | None:
    """A negative one is no limit."""
    count = next((_whole(name, value) for name, value in source.read(*names).items()), -1)
    return None if count < 0 else count


def _scores(source: Source) -> dict[str, Any]:
    """A chat request has a switch and a count, where the others have the count alone."""
    asked = source.get("logprobs", False)
    if isinstance(asked, bool):
        asked = source.get("top_logprobs", 20) if asked else 0
    if (count := _whole("n_probs", source.get("n_probs", 0)) or _whole("logprobs", asked)) <= 0:
        return {}
    is_processed = checks.boolean("post_sampling_probs", source.get("post_sampling_probs", False))
    return {"logprobs": count, "logprobs_mode": "processed" if is_processed else "raw"}


def _biases(source: Source, end_id: int | Sequence[int] | None) -> dict[int, float]:
    """Pairs or a mapping, in which false is a ban and a token's biases add up. `ignore_eos` bans the end ids."""
    biases: dict[int, float] = {}
    for id_, value in pairs("logit_bias", logit_bias_from_json(source.get("logit_bias", [])), "an id and a bias"):
        token = checks.integer("a logit_bias id", id_)
        bias = -math.inf if value is False else checks.bias("a bias of logit_bias", value)
        biases[token] = biases.get(token, 0) + bias
    if checks.boolean("ignore_eos", source.get("ignore_eos", False)) and end_id is not None:
        biases |= dict.fromkeys(as_ids(checks.id_or_ids("end_id", end_id)), -math.inf)
    return biases
