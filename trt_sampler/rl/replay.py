"""The trainer's side of a draw: the token's logprob within the set that it was drawn from, with its gradient."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trt_sampler.common import checks
from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD
from trt_sampler.features import SETTINGS

_FLOATS = (*checks.FLOAT_DTYPES, torch.float64)
_INTEGERS = (torch.int32, torch.int64)
_CHUNK_LOGITS = 1 << 24  # whole rows are worked on in chunks of this size, which bounds the temporary memory


def replay_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    kept_ids: Tensor | None = None,
    kept_counts: Tensor | None = None,
) -> Tensor:
    """Each token's logprob under softmax(logits / temperature) within its kept set. Differentiable in `logits`.

    logits:      [..., vocab] in any float dtype, any strides. No logit outside a set gets a gradient.
    tokens:      [...] int32 or int64. A token is always in its own set. A negative one is padding.
    temperature: a number, or a tensor with the leading dimensions of `tokens`, such as one value a sequence.
    kept_ids:    [..., width] int32 or int64, each set's ids and then -1.
    kept_counts: [...] int32 or int64, each set's true size. Where it exceeds `width`, or without `kept_ids`, the set
                 is the best `count` tokens of these logits, in the order (logit descending, id ascending).
                 That is another set if typical, XTC or a ban dropped some of the best tokens.

    With neither, the set is the vocabulary. Of a row whose set is listed in full, only those columns are read.
    Returns fp32 [...], or fp64 for fp64 logits. Padding, an empty set and a greedy temperature give 0.
    It waits for the device. Raises ValueError on a wrong shape, dtype, device or id.
    """
    _check(logits, tokens, kept_ids, kept_counts)
    if logits.dim() == 1:  # whole rows are picked by an index, which needs a dimension
        ids, counts = (None if each is None else each[None] for each in (kept_ids, kept_counts))
        return replay_logprobs(logits[None], tokens[None], temperature=temperature, kept_ids=ids, kept_counts=counts)[0]
    temperatures = _temperatures(temperature, tokens)
    drawn = (tokens >= 0) & (temperatures >= GREEDY_TEMPERATURE_THRESHOLD)
    temperatures = temperatures.where(drawn, 1).to(torch.promote_types(logits.dtype, torch.float32))
    tokens = tokens.long().clamp(min=0)
    if kept_counts is None:
        kept_counts = torch.full_like(tokens, logits.shape[-1] if kept_ids is None else kept_ids.shape[-1])
    ids = tokens.new_empty(*tokens.shape, 0) if kept_ids is None else kept_ids.long()
    counts = kept_counts.long().where(drawn & (kept_counts != 1), 0)  # a set of one is the token, listed or not

    overflowed = counts > ids.shape[-1]
    logprobs = _within_lists(logits, tokens, temperatures, ids, counts.masked_fill(overflowed, 0))
    rows = overflowed.nonzero(as_tuple=True)
    if not len(rows[0]):
        return logprobs
    return logprobs.index_put(rows, _WithinBest.apply(logits, rows, tokens[rows], temperatures[rows], counts[rows]))


def _within_lists(logits: Tensor, tokens: Tensor, temperatures: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
    """The token takes column 0, so that it counts once whether or not it is listed."""
    own = tokens[..., None]
    others = (torch.arange(ids.shape[-1], device=ids.device) < counts[..., None]) & (ids >= 0) & (ids != own)
    values = logits.gather(-1, torch.cat([own, ids.where(others, own)], -1)).to(temperatures.dtype)
    # A token that is alone gets 0 even if its logit is not finite, as under padding it may not be.
    first = values[..., :1].where(others.any(-1, keepdim=True), 0)
    return _log_softmax(torch.cat([first, values[..., 1:].where(others, -math.inf)], -1), temperatures)[..., 0]


class _WithinBest(torch.autograd.Function):
    """For the rows whose sets are not listed. Autograd would keep several fp32 copies of them; this keeps each set's
    last member, and works the probabilities out again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: tuple[Tensor, ...], tokens: Tensor, temperatures: Tensor, counts: Tensor
    ) -> Tensor:
        logprobs, last_values, last_ids = (torch.empty_like(each) for each in (temperatures, temperatures, tokens))
        for part, _, values in _chunks(logits, rows, temperatures.dtype):
            last_values[part], last_ids[part] = _last_of_best(values, counts[part])
            kept = _masked(values, tokens[part], last_values[part], last_ids[part])
            logprobs[part] = _log_softmax(kept, temperatures[part]).gather(1, tokens[part, None])[:, 0]
        ctx.save_for_backward(logits, tokens, temperatures, last_values, last_ids, *rows)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, tokens, temperatures, last_values, last_ids, *rows = ctx.saved_tensors
        gradient, scales = logits.new_zeros(logits.shape), (upstream / temperatures)[:, None]
        for part, index, values in _chunks(logits, rows, temperatures.dtype):
            kept = _masked(values, tokens[part], last_values[part], last_ids[part])
            slopes = _log_softmax(kept, temperatures[part]).exp_().mul_(-scales[part])
            gradient[index] = slopes.scatter_add_(1, tokens[part, None], scales[part]).to(gradient.dtype)
        return gradient, None, None, None, None


def _chunks(
    logits: Tensor, rows: tuple[Tensor, ...], dtype: torch.dtype
) -> Iterator[tuple[slice, tuple[Tensor, ...], Tensor]]:
    """Some of `rows` at a time: their place among all, their index into `logits`, and a copy of their logits."""
    size = max(_CHUNK_LOGITS // logits.shape[-1], 1)
    for start in range(0, len(rows[0]), size):
        part = slice(start, start + size)
        index = tuple(coordinates[part] for coordinates in rows)
        yield part, index, logits[index].to(dtype)


def _last_of_best(values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The logit and the id of each row's `count`-th token. A row that is kept whole needs no sorting, and gets -inf."""
    is_whole = counts >= (values != -math.inf).sum(1)
    counts = counts.masked_fill(is_whole, 1)[:, None]
    last = values.topk(int(counts.max())).values.gather(1, counts - 1)
    ties_kept = counts - (values > last).sum(1, keepdim=True)
    last_ids = ((values == last).cumsum(1, dtype=torch.int32) < ties_kept).sum(1)
    return last[:, 0].masked_fill(is_whole, -math.inf), last_ids


def _masked(values: Tensor, tokens: Tensor, last_values: Tensor, last_ids: Tensor) -> Tensor:
    """Overwrites what is behind the last member, apart from the token, with -inf. A NaN stays, and so shows."""
    ids, last = torch.arange(values.shape[1], device=values.device), last_values[:, None]
    behind = (values < last) | ((values == last) & (ids > last_ids[:, None]))
    return values.masked_fill_(behind.scatter_(1, tokens[:, None], False), -math.inf)


def _log_softmax(values: Tensor, temperatures: Tensor) -> Tensor:
    """The maximum is taken off before the division, as in the sampler, or a low temperature would magnify rounding."""
    return ((values - values.detach().amax(-1, keepdim=True)) / temperatures[..., None]).log_softmax(-1)


def _check(logits: Tensor, tokens: Tensor, kept_ids: Tensor | None, kept_counts: Tensor | None) -> None:
    if not isinstance(logits, Tensor) or logits.dtype not in _FLOATS or not logits.dim() or not logits.shape[-1]:
        raise checks.wrong_type("logits", logits, "a floating-point tensor of shape [..., vocab]")
    *shape, vocab_size = logits.shape
    checks.tensor("tokens", tokens, tuple(shape), logits.device, _INTEGERS, contiguous=False)
    if kept_ids is not None:
        checks.tensor("kept_ids", kept_ids, (*shape, None), logits.device, _INTEGERS, contiguous=False)
    if kept_counts is not None:
        checks.tensor("kept_counts", kept_counts, tuple(shape), logits.device, _INTEGERS, contiguous=False)
    for name, ids in (("tokens", tokens), ("kept_ids", kept_ids)):
        if ids is not None and ids.numel():  # on a GPU, a wrong index would end the process
            checks.in_vocabulary(name, int(ids.max()), vocab_size)


def _temperatures(temperature: float | Tensor, tokens: Tensor) -> Tensor:
    """One for each token, rounded to fp32 as the sampler's is."""
    if not isinstance(temperature, Tensor):
        return torch.full_like(tokens, SETTINGS["temperature"].check("temperature", temperature), dtype=torch.float32)
    leading = tuple(tokens.shape[: temperature.dim()])
    checks.tensor("temperature", temperature, leading, tokens.device, _FLOATS, contiguous=False)
    return temperature.detach().float().reshape(leading + (1,) * (tokens.dim() - len(leading))).expand_as(tokens)
