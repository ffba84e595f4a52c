"""transformers' `GenerationConfig`. A setting that `generate` would not act on is off here too."""

from collections.abc import Collection
from typing import Any

from trt_sampler.common import checks
from trt_sampler.integrations.params.source import Source, Unsupported, always, pairs, unless, unless_empty
from trt_sampler.params import SamplingParams

_LOWEST = -(2**63)
_DEFAULT_NEW_TOKENS = 20
_DEFAULT_TOP_K = 50

# transformers keeps these entries in a config without acting on them. Models ship them for other engines.
OUTPUT_PENALTIES = ("presence_penalty", "frequency_penalty")

_UNSUPPORTED_PROCESSORS: Unsupported = {
    "guidance_scale": unless(1),
    "encoder_repetition_penalty": unless(1),
    "encoder_no_repeat_ngram_size": lambda value: checks.real("encoder_no_repeat_ngram_size", value) > 0,
    "forced_bos_token_id": always,
    "forced_eos_token_id": always,
    "remove_invalid_values": unless(False),
    "exponential_decay_length_penalty": always,
    "begin_suppress_tokens": unless_empty,
}
# What changes the logits before the temperature: the part that the kernel lacks, and all of it.
LACKING_PROCESSORS = (*_UNSUPPORTED_PROCESSORS, "renormalize_logits")
PROCESSORS = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "sequence_bias"),
    *("min_length", "min_new_tokens", *OUTPUT_PENALTIES, *LACKING_PROCESSORS),
)
_UNSUPPORTED: Unsupported = {
    **_UNSUPPORTED_PROCESSORS,
    "stop_strings": unless_empty,
    "token_healing": unless(False),
    **dict.fromkeys(("max_time", "watermarking_config", "constraints", "force_words_ids"), always),
}
_UNSUPPORTED_WITH_BEAMS: Unsupported = {
    "do_sample": unless(False),
    "renormalize_logits": unless(False),
    "num_beam_groups": lambda value: checks.real("num_beam_groups", value) > 1,
}
_UNSUPPORTED_WITHOUT_BEAMS: Unsupported = {
    "use_mtp": unless(False),
    **dict.fromkeys(("dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit"), always),
}
_UNSUPPORTED_FILTERS: Unsupported = {"top_h": always}
_LATE_FILTERS = {  # whether transformers acts on a value
    "typical_p": lambda value: checks.real("typical_p", value) < 1,
    "epsilon_cutoff": lambda value: 0 < checks.real("epsilon_cutoff", value) < 1,
    "eta_cutoff": lambda value: 0 < checks.real("eta_cutoff", value) < 1,
}
_CONTRASTIVE_SEARCH: Unsupported = {"penalty_alpha": lambda value: checks.real("penalty_alpha", value) > 0}


def from_generation_config(config: Any, *, prompt_length: int = 0, ignore: Collection[str] = ()) -> SamplingParams:
    """From a transformers `GenerationConfig`: greedy without `do_sample`, and with it `top_k` is 50.

    `max_length` and `min_length` count the prompt, so they need `prompt_length`. Without any limit, 20 tokens
    are generated. Of a config's own entries, `seed`, `presence_penalty` and `frequency_penalty` are honoured, and
    the rest are let through.
    """
    source = Source(config, ignore)
    source.refuse(_UNSUPPORTED)
    ends = _token_ids(source, "eos_token_id")
    return SamplingParams(
        **_search(source),
        **_lengths(source, checks.integer("prompt_length", prompt_length)),
        **source.read("seed", "repetition_penalty", *OUTPUT_PENALTIES),
        n=checks.integer("num_return_sequences", source.get("num_return_sequences", 1), 1),
        no_repeat_ngram_size=_count(source, "no_repeat_ngram_size"),
        logit_bias=_token_biases(source.get("sequence_bias", [])) or None,
        bad_token_ids=[*_bad_words(source, ends), *_token_ids(source, "suppress_tokens")] or None,
        end_id=ends or None,
    )


def _search(source: Source) -> dict[str, Any]:
    """The fields of the decoding mode that transformers would choose."""
    width = checks.integer("num_beams", source.get("num_beams", 1), 1)
    if width > 1:
        source.refuse(_UNSUPPORTED_WITH_BEAMS, " with num_beams > 1")
        stopping = source.get("early_stopping", False)
        return {
            "use_beam_search": True,
            "best_of": width,
            "length_penalty": source.get("length_penalty", 1.0),
            # transformers accepts whatever equals a bool, and then asks whether it `is True`.
            "early_stopping": stopping is True if stopping in (False, True) else stopping,
        }
    source.refuse(_UNSUPPORTED_WITHOUT_BEAMS)
    top_k = source.get("top_k", _DEFAULT_TOP_K)
    if not source.get("do_sample"):
        if source.get("penalty_alpha") and checks.real("top_k", top_k) > 1:
            source.refuse(_CONTRASTIVE_SEARCH)
        return {}
    source.refuse(_UNSUPPORTED_FILTERS)
    fields = {"temperature": source.get("temperature", 1.0), "top_k": top_k, **source.read("top_p", "min_p")}
    fields |= {name: value for name, value in source.read(*_LATE_FILTERS).items() if _LATE_FILTERS[name](value)}
    if "top_p" in fields:
        fields["top_p"] = min(checks.real("top_p", fields["top_p"]), 1)
        if fields["top_p"] < 1 and fields.get("min_p"):  # with either one off, the order makes no difference
            fields["top_p_base"] = "top_k"
    return fields


def _lengths(source: Source, prompt_length: int) -> dict[str, Any]:
    if (new_tokens := source.get("max_new_tokens")) is not None:
        most = checks.integer("max_new_tokens", new_tokens, 1, 2**63 - 1)
    else:
        longest = source.get("max_length", prompt_length + _DEFAULT_NEW_TOKENS)
        most = checks.integer("max_length", longest, prompt_length + 1, 2**63 - 1) - prompt_length
    least = _count(source, "min_new_tokens")
    if least is None:
        least = max((_count(source, "min_length") or 0) - prompt_length, 0)
    return {"min_tokens": min(least, most) or None, "max_tokens": most}


def _count(source: Source, name: str) -> int | None:
    """A negative one is off, like 0."""
    value = source.get(name)
    return None if value is None else max(checks.integer(name, value, _LOWEST), 0)


def _token_ids(source: Source, name: str) -> list[int]:
    """One id or several, without the negative ones, which match no token."""
    value = source.get(name, [])
    listed = value.tolist() if hasattr(value, "tolist") else value
    ids = checks.integers(name, [listed] if isinstance(listed, int) else listed, _LOWEST)
    return [token for token in ids if token >= 0]


def _bad_words(source: Source, ends: list[int]) -> list[tuple[int, ...]]:
    """transformers never bans an end token through `bad_words_ids`."""
    listed = checks.items("bad_words_ids", source.get("bad_words_ids", []))
    words = [checks.integers(f"bad_words_ids[{at}]", word) for at, word in enumerate(listed)]
    return [word for word in words if len(word) != 1 or word[0] not in ends]


def _token_biases(sequence_bias: Any) -> dict[int, float]:
    biases = {}
    for sequence, bias in pairs("sequence_bias", sequence_bias, "a list of ids and a bias"):
        ids = checks.integers("a sequence of sequence_bias", sequence)
        if len(ids) != 1:
            raise ValueError(f"trt_sampler does not support sequence_bias for several tokens, got {checks.shown(ids)}")
        biases[ids[0]] = checks.bias("a bias of sequence_bias", bias)
    return biases
