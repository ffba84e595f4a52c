"""The ops in plain torch, with FlashInfer's rule for ties: all are kept. Each filter sorts the rows.

They serve CPU tensors. All but the draws from a seed run on any device without a sync.
"""

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD, MAX_TEMPERATURE
from trt_sampler.ops.arguments import FilterArgs, sanitize_top_k


def divisor(temperature: Tensor) -> tuple[Tensor, Tensor]:
    """What each row is divided by, and whether its temperature makes it greedy instead."""
    is_cold = ~(temperature >= GREEDY_TEMPERATURE_THRESHOLD)
    return temperature.clamp(max=MAX_TEMPERATURE).masked_fill_(is_cold, 1.0), is_cold


def are_bad(weights: Tensor) -> Tensor:
    """For each row of probabilities: whether it has a negative value, or a sum that is not finite or is 0."""
    total = weights.sum(1, dtype=torch.float32)
    return ~(total.isfinite() & (total > 0) & (weights.amin(1) >= 0))


def mask_top_k(logits: Tensor, filters: FilterArgs) -> Tensor:
    masked = _top_k(logits, filters.as_tensors(logits)[1], -torch.inf)
    return masked.masked_fill(~logits.amax(1, keepdim=True).isfinite(), -torch.inf).contiguous()


def filter_logits(logits: Tensor, filters: FilterArgs) -> Tensor:
    masked, top_p = mask_top_k(logits, filters), filters.as_tensors(logits)[2]
    if top_p is None:
        return masked
    # Where top-p is off, a token whose probability underflows to 0 must stay.
    is_dropped = (compute_probs(masked, FilterArgs(top_p=top_p), False) == 0) & ~(top_p[:, None] >= 1)
    return masked.masked_fill_(is_dropped, -torch.inf)


def compute_probs(logits: Tensor, filters: FilterArgs, filters_make_greedy: bool = True) -> Tensor:
    """With `filters_make_greedy`, k = 1 and p = 0 keep one token, and not its ties."""
    temperature, top_k, top_p = filters.as_tensors(logits)
    temperature, is_greedy = divisor(temperature)
    if filters_make_greedy and top_k is not None:
        is_greedy |= top_k == 1
    if filters_make_greedy and top_p is not None:
        is_greedy |= ~(top_p > 0)
    peak, best = logits.max(1, keepdim=True)
    scaled = logits.new_empty(logits.shape, dtype=torch.float32)
    torch.sub(_top_k(logits, top_k, -torch.inf), peak.float(), out=scaled).div_(temperature[:, None])
    probs = scaled.masked_fill_(is_greedy[:, None], -torch.inf).scatter_(1, best, 0.0).softmax(1)
    return _top_p(probs, top_p).masked_fill_(~peak.isfinite(), 0.0)


softmax = compute_probs


def renorm_top_p(weights: Tensor, filters: FilterArgs) -> Tensor:
    probs = weights.new_empty(weights.shape, dtype=torch.float32)
    torch.div(weights, weights.sum(1, keepdim=True, dtype=torch.float32), out=probs)
    return _top_p(probs, filters.as_tensors(weights)[2]).masked_fill_(are_bad(weights)[:, None], 0.0)


def draw_from_probs(weights: Tensor, filters: FilterArgs, seed: Tensor, offset: Tensor, check_nan: bool) -> Tensor:
    return _draw(_top_k(renorm_top_p(weights, filters), filters.as_tensors(weights)[1], 0.0), seed, offset)


def draw_from_logits(
    logits: Tensor, filters: FilterArgs, seed: Tensor, offset: Tensor, filters_make_greedy: bool
) -> tuple[Tensor, Tensor]:
    probs = compute_probs(logits, filters, filters_make_greedy)
    return _draw(probs, seed, offset), probs


def multinomial(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """torch's own draw, as int64 [rows], with -1 for a bad row."""
    is_bad = are_bad(weights)
    tokens = torch.multinomial(weights.masked_fill(is_bad[:, None], 1.0), 1, generator=generator)
    return tokens[:, 0].masked_fill_(is_bad, -1)


def _draw(probs: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    if not len(probs):  # empty CUDA batches come here too, since FlashInfer cannot launch one
        return probs.new_empty(0, dtype=torch.int32)
    uniform = torch.from_numpy(_uniforms(seed, offset, len(probs)))[:, None]
    mass = probs.cumsum(1, dtype=torch.float64)
    # The target lies in (0, total], so the first token to reach it has some mass of its own.
    return (mass < (1 - uniform) * mass[:, -1:]).sum(1, dtype=torch.int32).masked_fill_(mass[:, -1] == 0, -1)


def _top_k(rows: Tensor, top_k: Tensor | None, dropped: float) -> Tensor:
    if top_k is None:
        return rows
    last_kept = sanitize_top_k(top_k, rows.shape[1]).long()[:, None] - 1
    return rows.masked_fill(rows < rows.sort(descending=True).values.gather(1, last_kept), dropped)


def _top_p(probs: Tensor, top_p: Tensor | None) -> Tensor:
    if top_p is None:
        return probs
    ordered = probs.sort(descending=True).values
    mass, share = ordered.cumsum(1, dtype=torch.float64), top_p.masked_fill(top_p >= 1, torch.inf)[:, None]
    last_kept = (mass[:, :-1] < share * mass[:, -1:]).sum(1, keepdim=True)
    kept = probs.masked_fill(probs < ordered.gather(1, last_kept), 0.0)
    return kept / kept.sum(1, keepdim=True)


def _uniforms(seed: Tensor, offset: Tensor, rows: int) -> np.ndarray:
    """Row r takes number r of its pair's stream, whether the rows share one pair or each has its own."""
    keys = torch.stack(torch.broadcast_tensors(seed, offset), 1).numpy().view(np.uint64)
    if len(keys) == 1:
        return np.random.Generator(np.random.Philox(key=keys[0])).random(rows)
    fours = (np.random.Generator(np.random.Philox(key=key, counter=row // 4)).random(4) for row, key in enumerate(keys))
    return np.array([four[row % 4] for row, four in enumerate(fours)])
