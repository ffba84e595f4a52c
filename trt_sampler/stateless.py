"""`sample_logits`: the fused kernel for callers who have only logits and per-row settings."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Generator, Tensor

from trt_sampler import sampling_utils
from trt_sampler.backends.slotless import backend_for
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED, MAX_VOCAB_SIZE
from trt_sampler.features import FIELD_TYPES, NAMED, SETTINGS, WARPERS, Flag
from trt_sampler.features.feature import FLOAT
from trt_sampler.features.scores import MODES
from trt_sampler.features.top_p_base import BASES
from trt_sampler.layout import Score
from trt_sampler.step import StepOutputs, columns
from trt_sampler.step.outputs import OutputLayout, new_step_layout, step_layout

_LOGPROBS, _ENTROPY, _KEPT_IDS = int(Score.LOGPROBS), int(Score.ENTROPY), int(Score.KEPT_IDS)


class SampledTuple(NamedTuple):
    """The part of a `Sampled` that unpacks."""

    tokens: Tensor
    errors: Tensor
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None


class Sampled(SampledTuple):
    """What `sample_logits` returns, all on the logits' device. What was not asked for is None.

    tokens:       int32 [B], always a valid id: 0 for a row that failed.
    errors:       int32 [B], a `layout.RowError` where the row failed, else 0.
    logprobs:     fp32 [B], of the drawn token. NaN for a row that failed.
    ranks:        int32 [B], from 1, in the order (logit descending, id ascending). -1 for a row that failed.
    top_ids:      int32 [B, logprobs], best first; -1 past the row's last finite logit.
    top_logprobs: fp32 [B, logprobs].

    It is a tuple of those six. The others are attributes only:

    entropies:    fp32 [B], in nats. NaN for a row that failed.
    kept_ids:     int32 [B, max_kept_ids]: the set that the token was drawn from, best first, and then -1.
    kept_counts:  int32 [B], its true size, which may be more than `max_kept_ids`. -1 for a row that failed.
    """

    entropies: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_counts: Tensor | None = None


def sample_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    top_n_sigma: float | Tensor | None = None,
    typical_p: float | Tensor | None = None,
    epsilon_cutoff: float | Tensor | None = None,
    eta_cutoff: float | Tensor | None = None,
    xtc_probability: float | Tensor | None = None,
    xtc_threshold: float | Tensor = 0.1,
    top_p_base: Literal["filtered", "top_k", "row"] = "filtered",
    temperature_last: bool = False,
    logprobs: int | None = None,
    logprobs_mode: Literal["raw", "tempered", "processed"] = "raw",
    return_entropy: bool = False,
    max_kept_ids: int | None = None,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Sampled:
    """Draws one token from each row, by `TorchSampler`'s rules and in one pass over the logits.

    logits:       [B, vocab] in bf16, fp16 or fp32, any strides, read only. -inf bans a token. A row with a
                  NaN, +inf or no finite logit fails alone: see `Sampled.errors`.
    temperature and the filters, as in `SamplingParams`: each None (off), a number, or a [B] tensor on the
                  logits' device. With none of them, the draw is from softmax(logits); temperature 0 is greedy.
                  Values in tensors are not checked: one out of range acts as the nearest in range, and a NaN is
                  greedy for the temperature, top-p and min-p, and switches any other filter off, as does a
                  negative `top_n_sigma`.
    top_p_base, temperature_last: as in `SamplingParams`, for all rows.
    logprobs:     how many of the best tokens to report. 0 gives the drawn token's logprob and rank alone.
    logprobs_mode: the distribution that the logprobs, ranks and entropies are about.
    max_kept_ids: how many ids of each kept set to report. 0 gives the sets' sizes alone.
    seed, offset: int64 tensors on the logits' device, both or neither, read only. They win over `generator`.
                  With shape [1], rows get different noise; add 1 to `offset` for the next call. With shape
                  [B], a row gets the token of a request with that seed and `offset` tokens before it.

    Never syncs. With `seed` and `offset` it can be captured in a CUDA graph and compiled.
    Raises ValueError on a wrong shape, dtype, device or number, and in a capture without `seed` and `offset`.
    """
    logits = sampling_utils.checked_rows("logits", logits)
    if logits.shape[1] > MAX_VOCAB_SIZE:
        raise ValueError(f"logits must have at most {MAX_VOCAB_SIZE} columns, got {logits.shape[1]}")
    mode = MODES[checks.choice("logprobs_mode", logprobs_mode, MODES)]
    num_top = 0 if logprobs is None else checks.integer("logprobs", logprobs, 0, MAX_SORTED)
    num_kept = 0 if max_kept_ids is None else checks.integer("max_kept_ids", max_kept_ids, 0, MAX_SORTED)
    flags = _ENTROPY if checks.boolean("return_entropy", return_entropy) else 0
    flags |= (0 if logprobs is None else _LOGPROBS) | (0 if max_kept_ids is None else _KEPT_IDS)
    settings = {
        "temperature": 1.0 if temperature is None else temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "top_n_sigma": top_n_sigma,
        "typical_p": typical_p,
        "epsilon_cutoff": epsilon_cutoff,
        "eta_cutoff": eta_cutoff,
        "xtc_probability": xtc_probability,
        "xtc_threshold": None if xtc_probability is None else xtc_threshold,
        "top_p_base": None if top_p_base == "filtered" else top_p_base,
        "temperature_last": None if temperature_last is False else temperature_last,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    per_row = [_per_row(name, value, logits) for name, value in given.items()]
    numbers = [_number(name, value) for name, value in given.items()]
    seed, offset = _randomness(logits, generator, seed, offset)
    scores = flags | mode if flags else 0, num_top, num_kept
    arguments = logits, " ".join(given), per_row, numbers, seed, offset, *scores
    if torch.compiler.is_compiling():
        out = _layout(new_step_layout, logits, *scores).view(_operator(*arguments))
    else:  # the dispatcher takes longer than the kernel
        _, out = _sample(*arguments)
    if logprobs is None:
        result = Sampled(out.new_tokens, out.errors)
    else:
        result = Sampled(out.new_tokens, out.errors, out.logprobs, out.ranks, out.top_ids, out.top_logprobs)
    if return_entropy:
        result.entropies = out.entropies
    if max_kept_ids is not None:
        result.kept_ids = out.kept_ids if num_kept else out.new_tokens.new_empty(logits.shape[0], 0)
        result.kept_counts = out.kept_counts
    return result


def _sample(
    logits: Tensor,
    names: str,
    per_row: list[Tensor | None],
    numbers: list[float],
    seed: Tensor,
    offset: Tensor,
    score_flags: int,
    num_top: int,
    num_kept: int,
) -> tuple[Tensor, StepOutputs]:
    """A schema has no unions, so each named setting comes as a tensor or None, and as a number."""
    fields: dict[str, Any] = {"flags": Flag.SCORES, "score_flags": score_flags, "num_top": num_top, "seed": seed}
    for name, values, number in zip(names.split(), per_row, numbers, strict=True):
        fields["flags"] |= NAMED[name].flag if name in NAMED else 0
        fields[name] = values if values is not None else WARPERS[name].rounded(number) if name in WARPERS else number
    settings = columns.of(**fields) + columns.halves("length", "epoch", offset)
    if seed.shape[0] == 1:
        settings += columns.SAMPLE_IS_SLOT
    buffer, out = _layout(step_layout, logits, score_flags, num_top, num_kept).allocate(logits.device)
    if score_flags:
        buffer.fill_(-1)  # a failed row keeps it, which is NaN as a float
    if len(logits):
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        backend_for(logits.device, logits.shape[1]).sample_rows(logits, settings, out)
    return buffer, out


def _layout(make: Any, logits: Tensor, score_flags: int, num_top: int, num_kept: int) -> OutputLayout[StepOutputs]:
    """`make` is `step_layout`, or under a compiler, whose sizes cannot be a cache's keys, `new_step_layout`."""
    return make(logits.shape[0], 1, score_flags != 0, num_top, 0, num_kept, False)


_operator = torch.library.custom_op(
    "trt_sampler::sample_logits",
    lambda *arguments: _sample(*arguments)[0],
    mutates_args=(),
    schema="(Tensor logits, str names, Tensor?[] per_row, float[] numbers, Tensor seed, Tensor offset, "
    "SymInt score_flags, SymInt num_top, SymInt num_kept) -> Tensor",
)
_operator.register_fake(
    lambda logits, *others: logits.new_empty(_layout(new_step_layout, logits, *others[-3:]).size, dtype=torch.int32)
)


def _per_row(name: str, value: Any, logits: Tensor) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    if FIELD_TYPES[name] is FLOAT:
        return checks.floats_per_row(name, value, logits)
    return checks.per_row(name, value, logits, checks.TOP_K_DTYPES)


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        return 0.0
    value = SETTINGS[name].check(name, value)
    return float(BASES[value] if name == "top_p_base" else value)


def _randomness(
    logits: Tensor, generator: Generator | None, seed: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    if isinstance(seed, Tensor) and seed.numel() != 1:
        dtypes = (torch.int64,)
        return checks.per_row("seed", seed, logits, dtypes), checks.per_row("offset", offset, logits, dtypes)
    return sampling_utils.seed_and_offset(logits.device, generator, seed, offset)
