"""One request's settings, checked as far as they can be without knowing the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import wraps
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.features import FEATURES, SETTINGS, WARPERS, Use
from trt_sampler.features.feature import Warper
from trt_sampler.features.fields import Params
from trt_sampler.features.fields import Words as Words
from trt_sampler.features.fields import as_ids as as_ids
from trt_sampler.features.thinking import never_closes

_Biases = dict  # pickles of the first release name it

# What to use for the keywords that other libraries have.
_INSTEAD = {
    **dict.fromkeys(("stop", "stop_strings"), "stop_token_ids, or for strings trt_sampler.text.Detokenizer"),
    **dict.fromkeys(("bad", "bad_words"), "bad_token_ids, or for strings trt_sampler.text.string_bans"),
    **dict.fromkeys(("logits_processor", "logits_processors"), "Request(logits_processors=...)"),
    **dict.fromkeys(("num_beams", "beam_width"), "use_beam_search=True with best_of"),
    **dict.fromkeys(
        ("guided_decoding", "json_schema", "response_format", "structured_outputs"),
        "sample_async(bitmask=...), which trt_sampler.integrations.xgrammar.SchemaCompiler can fill",
    ),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens"), "bad_token_ids"),
    **dict.fromkeys(("do_sample", "greedy"), "temperature, where 0 is greedy"),
    **dict.fromkeys(("max_completion_tokens", "max_length"), "max_tokens, which counts only the output"),
    **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
    "dry_sequence_breakers": "dry_breaker_ids, which trt_sampler.text.breaker_ids finds",
    "eos_token_id": "end_id",
    "num_return_sequences": "n",
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Params):
    """How one request is sampled. docs/settings.md describes each field and the order they act in.

    With no temperature and no filter set, the request is greedy. Lists are copied into
    tuples, and dicts into read-only ones. A value of the wrong type or out of range raises a
    ValueError that names it.
    """

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            value, default = getattr(self, name), getattr(SamplingParams, name)
            object.__setattr__(self, name, default if value is None or value is default else setting.check(name, value))
        for feature in FEATURES:
            feature.check(self)
        if self.use_beam_search:
            self._check_beams()
        elif self.num_slots > 1 and not self._warpers():
            raise ValueError(
                f"n={self.n}, best_of={self.best_of} would give equal greedy samples: "
                f"set one of {', '.join(WARPERS)}, or use_beam_search=True"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds plain values, and one from an earlier release lacks the newer fields."""
        vars(self).update(state)
        if self.greedy:  # a stored request may have a key that it never used
            vars(self)["watermark_key"] = None
        if self.thinking_token_budget is not None and never_closes(self):  # or a budget that could not act
            vars(self).update({name: None for name in SETTINGS if name.startswith("thinking_")})
        SamplingParams.__post_init__(self)

    def __eq__(self, other: object) -> bool:
        """An `embedding_bias` equals only itself, since a write to it shows in the next step."""
        if not isinstance(other, SamplingParams):
            return NotImplemented
        return self.embedding_bias is other.embedding_bias and all(
            getattr(self, name) == getattr(other, name) for name in SETTINGS if name != "embedding_bias"
        )

    @property
    def greedy(self) -> bool:
        """Whether the best token is taken without a draw."""
        warpers = self._warpers()
        return not warpers or Use.GREEDY in [warper.use(value, MAX_VOCAB_SIZE) for warper, value in warpers]

    def _warpers(self) -> list[tuple[Warper, float]]:
        """The temperature and the filters that are set, with their values."""
        return [(warper, value) for name, warper in WARPERS.items() if (value := getattr(self, name)) is not None]

    def _check_beams(self) -> None:
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if setting.with_beams is not None and value not in (getattr(SamplingParams, name), *setting.with_beams):
                shown = name if name == "watermark_key" else f"{name}={checks.shown(value)}"
                raise ValueError(f"beam search ranks sequences and draws nothing, so it cannot take {shown}")


def _explaining_unknown_keywords(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def checked_init(self: SamplingParams, **fields: Any) -> None:
        if unknown := [name for name in fields if name not in SETTINGS]:
            name = unknown[0]
            instead = _INSTEAD.get(name) or " or ".join(get_close_matches(name, SETTINGS, 1, cutoff=0.7))
            advice = f"use {instead}" if instead else "docs/settings.md lists those that it has"
            raise TypeError(f"SamplingParams has no setting {checks.shown(name)}: {advice}")
        init(self, **fields)

    return checked_init


SamplingParams.__init__ = _explaining_unknown_keywords(SamplingParams.__init__)  # type: ignore[method-assign]


def logit_bias_from_json(value: Any) -> Any:
    """JSON's keys are strings. What is no id is left for `SamplingParams` to refuse."""
    if not isinstance(value, Mapping):
        return value
    return {int(key) if isinstance(key, str) and key.isdecimal() else key: bias for key, bias in value.items()}
