"""The fields of `SamplingParams` as the features read them. That class adds the checks, which the features make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trt_sampler.common.lazy import torch

Words = Sequence[int | Sequence[int]]


def as_ids(value: int | Sequence[int] | None) -> tuple[int, ...]:
    """A field that takes an id or several, as a tuple."""
    return () if value is None else (value,) if isinstance(value, int) else tuple(value)


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Params:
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
    embedding_bias: "torch.Tensor | None" = None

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

    @property
    def greedy(self) -> bool:
        raise NotImplementedError  # it depends on the features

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
