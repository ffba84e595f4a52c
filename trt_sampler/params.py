"""One request's settings, checked as far as they can be without knowing the model."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.features import FEATURES, SETTINGS, WARPERS, Use
from trt_sampler.features.feature import Warper
from trt_sampler.features.feature import as_ids as as_ids
from trt_sampler.features.scores import MODES
from trt_sampler.features.thinking import never_closes

LOGPROBS_MODES = tuple(MODES)

_Biases = dict  # pickles of the first release name it

Words = Sequence[int | Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is sampled. docs/settings.md describes each field and the order they act in.

    With no temperature and no filter set, the request is greedy. Lists are copied into
    tuples, and dicts into read-only ones. A value of the wrong type or out of range raises a
    ValueError that names it.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | Sequence[int] | None = None
    top_p_base: Literal["filtered", "top_k", "row"] = "filtered"
    top_n_sigma: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float = 0.1
    temperature_last: bool = False
    watermark_key: int | None = field(default=None, repr=False)  # a secret, which must stay out of logs
    watermark_context: int = 4

    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    penalty_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int | None = None
    dry_breaker_ids: Words | None = None
    logit_bias: Mapping[int, float] | None = None
    embedding_bias: torch.Tensor | None = None

    allowed_token_ids: Sequence[int] | None = None
    bad_token_ids: Words | None = None
    no_repeat_ngram_size: int | None = None
    no_repeat_ngram_window: int | None = None

    forced_token_ids: Sequence[int] | None = None
    thinking_token_budget: int | None = None
    thinking_start_ids: Sequence[int] | None = None
    thinking_end_ids: Sequence[int] | None = None
    thinking_forced_ids: Sequence[int] | None = None
    thinking_exit_ids: Sequence[int] | None = None

    stop_token_ids: Words | None = None
    min_tokens: int | None = None
    min_tokens_banned_ids: int | Sequence[int] | None = None
    max_tokens: int | None = None
    end_id: int | Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_detection: Mapping[str, int] | None = None

    logprobs: int | None = None
    logprobs_mode: Literal["raw", "tempered", "processed"] = "raw"
    logprob_token_ids: Sequence[int] | None = None
    prompt_logprobs: int | None = None
    return_entropy: bool = False
    return_kept_ids: bool = False

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 0.0
    early_stopping: bool | Literal["never"] = False
    beam_search_diversity_rate: float = 0.0
    beam_width_array: Sequence[int] | None = None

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

    @property
    def num_slots(self) -> int:
        """One for each sample, or for each beam at the widest step."""
        count = self.best_of or self.n
        return max(count, *self.beam_width_array) if self.beam_width_array else count

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The ids that end the request: none with `ignore_eos`."""
        return () if self.ignore_eos else as_ids(self.end_id)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    @property
    def wants_scores(self) -> bool:
        """Whether a step must report more than the token."""
        return self.wants_logprobs or self.picks_best or self.return_entropy or self.return_kept_ids

    @property
    def picks_best(self) -> bool:
        """Whether more samples are drawn than returned."""
        return not self.use_beam_search and self.num_slots > self.n

    def beam_width(self, step: int) -> int:
        """How many beams go on after the step with this number, counted from 0."""
        widths = self.beam_width_array
        return widths[min(step, len(widths) - 1)] if widths else self.num_slots

    def _warpers(self) -> list[tuple[Warper, float]]:
        """The temperature and the filters that are set, with their values."""
        return [(warper, value) for name, warper in WARPERS.items() if (value := getattr(self, name)) is not None]

    def _check_beams(self) -> None:
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if setting.with_beams is not None and value not in (getattr(SamplingParams, name), *setting.with_beams):
                shown = name if name == "watermark_key" else f"{name}={reprlib.repr(value)}"
                raise ValueError(f"beam search ranks sequences and draws nothing, so it cannot take {shown}")


def logit_bias_from_json(value: Any) -> Any:
    """JSON's keys are strings. What is no id is left for `SamplingParams` to refuse."""
    if not isinstance(value, Mapping):
        return value
    return {int(key) if isinstance(key, str) and key.isdecimal() else key: bias for key, bias in value.items()}
