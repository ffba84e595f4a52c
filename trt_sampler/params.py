"""One request's settings, checked as far as they can be without knowing the model."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import torch

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_TEMPERATURE
from trt_sampler.layout import is_greedy

LOGPROBS_MODES = ("raw", "tempered", "processed")
MAX_BEAM_SCHEDULE = 64

Words = Sequence[int | Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is sampled. docs/settings.md describes each field and the order they act in.

    With temperature, top_k, top_p and min_p all unset, the request is greedy. Lists are copied into
    tuples, and `logit_bias` into a read-only dict. A value of the wrong type or out of range raises a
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

    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logit_bias: Mapping[int, float] | None = None
    embedding_bias: torch.Tensor | None = None

    allowed_token_ids: Sequence[int] | None = None
    bad_token_ids: Words | None = None
    no_repeat_ngram_size: int | None = None

    stop_token_ids: Words | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    end_id: int | Sequence[int] | None = None
    ignore_eos: bool = False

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
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is None:
                object.__setattr__(self, name, getattr(SamplingParams, name))
            else:
                object.__setattr__(self, name, check(name, value))
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError(f"best_of must be at least n={self.n}, got {self.best_of}")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens={self.max_tokens}, got {self.min_tokens}")
        if self.use_beam_search:
            self._check_beams()
        else:
            self._check_samples()

    def __eq__(self, other: object) -> bool:
        """An `embedding_bias` equals only itself, since a write to it shows in the next step."""
        if not isinstance(other, SamplingParams):
            return NotImplemented
        return self.embedding_bias is other.embedding_bias and all(
            getattr(self, name) == getattr(other, name) for name in _CHECKS if name != "embedding_bias"
        )

    @property
    def greedy(self) -> bool:
        """Whether the best token is taken without a draw."""
        return self._draw_unset or is_greedy(
            1.0 if self.temperature is None else self.temperature,
            self.top_k or 0,
            1.0 if self.top_p is None else self.top_p,
            self.min_p or 0.0,
        )

    @property
    def num_slots(self) -> int:
        """One for each sample, or for each beam at the widest step."""
        return max((self.best_of or self.n, *(self.beam_width_array or ())))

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

    @property
    def _draw_unset(self) -> bool:
        return self.temperature is None and self.top_k is None and self.top_p is None and self.min_p is None

    def _check_samples(self) -> None:
        for name in ("length_penalty", "early_stopping", "beam_search_diversity_rate", "beam_width_array"):
            if getattr(self, name):
                raise ValueError(f"{name}={getattr(self, name)!r} needs use_beam_search=True")
        if self.num_slots > 1 and self._draw_unset:
            raise ValueError(
                f"n={self.n}, best_of={self.best_of} would give equal greedy samples: "
                "set temperature, top_k, top_p or min_p, or use_beam_search=True"
            )

    def _check_beams(self) -> None:
        neutral = {
            "temperature": (None, 0, 1),
            "top_k": (None, 0, -1),
            "top_p": (None, 1),
            "min_p": (None, 0),
            "top_p_decay": (None, 1),
            "logprobs_mode": ("raw", "tempered"),
            "return_entropy": (False,),
            "return_kept_ids": (False,),
        }
        for name, values in neutral.items():
            if getattr(self, name) not in values:
                raise ValueError(f"beam search draws nothing, so it cannot take {name}={getattr(self, name)!r}")


def as_ids(value: int | Sequence[int] | None) -> tuple[int, ...]:
    """A field that takes an id or several, as a tuple."""
    return () if value is None else (value,) if isinstance(value, int) else tuple(value)


def logit_bias_from_json(value: Any) -> Any:
    """JSON's keys are strings. What is no id is left for `SamplingParams` to refuse."""
    if not isinstance(value, Mapping):
        return value
    return {int(key) if isinstance(key, str) and key.isdecimal() else key: bias for key, bias in value.items()}


class _Biases(dict[int, float]):
    """Read-only, so that no unchecked id can reach the device."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("logit_bias is read-only: make other settings with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Biases, (dict(self),)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _id_or_ids(name: str, value: Any) -> int | tuple[int, ...]:
    return checks.integer(name, value) if _is_scalar(value) else checks.integers(name, value)


def _some(name: str, value: Any, low: int = 0) -> tuple[int, ...]:
    values = checks.integers(name, value, low)
    if not values:
        raise ValueError(f"{name} must not be empty, got {value!r}")
    return values


def _words(name: str, value: Any) -> tuple[int | tuple[int, ...], ...]:
    return tuple(
        (checks.integer if _is_scalar(word) else _some)(f"{name}[{i}]", word)
        for i, word in enumerate(checks.items(name, value))
    )


def _schedule(name: str, value: Any) -> tuple[int, ...]:
    widths = _some(name, value, low=1)
    if len(widths) > MAX_BEAM_SCHEDULE:
        raise ValueError(f"{name} must have at most {MAX_BEAM_SCHEDULE} entries, got {len(widths)}")
    return widths


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict from token id to bias")
    return _Biases((checks.integer(f"{name} id", id_), checks.bias(f"{name}[{id_}]", x)) for id_, x in value.items())


def _embedding_bias(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dim() != 1:
        raise checks.wrong_type(name, value, "a floating-point tensor of shape [vocab_size]")
    return value


_fraction = partial(checks.real, low=0, high=1)
_positive = partial(checks.integer, low=1)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "temperature": partial(checks.real, low=0, high=MAX_TEMPERATURE),
    "top_k": partial(checks.integer, low=-1, high=2**63 - 1),
    "top_p": _fraction,
    "min_p": _fraction,
    "seed": checks.seed,
    "top_p_decay": partial(checks.real, low=1e-30, high=1),
    "top_p_min": _fraction,
    "top_p_reset_ids": _id_or_ids,
    "repetition_penalty": partial(checks.real, low=1e-30),
    "presence_penalty": checks.real,
    "frequency_penalty": checks.real,
    "prompt_ignore_length": checks.integer,
    "logit_bias": _logit_bias,
    "embedding_bias": _embedding_bias,
    "allowed_token_ids": _some,
    "bad_token_ids": _words,
    "no_repeat_ngram_size": checks.integer,
    "stop_token_ids": _words,
    "min_tokens": checks.integer,
    "max_tokens": partial(checks.integer, low=1, high=2**63 - 1),
    "end_id": _id_or_ids,
    "ignore_eos": checks.boolean,
    "logprobs": checks.integer,
    "logprobs_mode": partial(checks.choice, options=LOGPROBS_MODES),
    "logprob_token_ids": checks.integers,
    "prompt_logprobs": checks.integer,
    "return_entropy": checks.boolean,
    "return_kept_ids": checks.boolean,
    "n": _positive,
    "best_of": _positive,
    "use_beam_search": checks.boolean,
    "length_penalty": partial(checks.real, low=-5, high=5),  # 2^24 tokens to this power still fit fp32
    "early_stopping": partial(checks.choice, options=(False, True, "never")),
    "beam_search_diversity_rate": partial(checks.real, low=-1e30, high=1e30),
    "beam_width_array": _schedule,
}
