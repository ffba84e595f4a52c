"""The bodies of `ops/guard.py` and `ops/flashinfer.py` in plain torch, with FlashInfer's rule for ties: all are kept.

Arguments are those of their namesakes there. All but the draws run on any device without a sync.
"""

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD, MAX_TEMPERATURE
from trt_sampler.ops.arguments import Limits, Settings, sanitize_top_k

# FlashInfer's rejection loop never ends at p = 0, and its kernels flush denormals to 0.
MIN_TOP_P = 1e-20
# At p = 1 its radix top-p drops the tail that an fp32 sum cannot see. Each of the three radix passes
# spends at most twice the row's mass, so this p is never reached.
TOP_P_OFF = 16.0


def is_bad(peak: Tensor) -> Tensor:
    """From the rows' maxima: a NaN or +inf in the row, or nothing but -inf."""
    return ~peak.isfinite()


def divisor(temperature: Tensor) -> tuple[Tensor, Tensor]:
    """What each row is divided by, and whether its temperature makes it greedy instead."""
    is_cold = ~(temperature >= GREEDY_TEMPERATURE_THRESHOLD)
    return temperature.clamp(max=MAX_TEMPERATURE).masked_fill_(is_cold, 1.0), is_cold


def limit(
    rows: Tensor,
    settings: Settings,
    offset: Tensor | None = None,
    *,
    top_k_if_off: int = 0,
    top_p_if_zero: float = MIN_TOP_P,
) -> Limits:
    _, top_k, top_p = settings.as_tensors(rows)
    if top_k is not None:
        top_k = sanitize_top_k(top_k, rows.shape[1])
        top_k.masked_fill_(top_k == rows.shape[1], top_k_if_off or rows.shape[1])
    if top_p is not None:
        top_p = torch.where(top_p < 1, top_p.masked_fill(top_p <= MIN_TOP_P, top_p_if_zero), TOP_P_OFF)
    return Limits(top_k, top_p, offset)


def normalize(weights: Tensor, settings: Settings, offset: Tensor | None = None) -> tuple[Tensor, Limits]:
    total = weights.sum(1, keepdim=True, dtype=torch.float32)
    bad = ~(total.isfinite() & (total > 0) & (weights.amin(1, keepdim=True) >= 0))
    probs = weights.new_empty(weights.shape, dtype=torch.float32)
    torch.div(weights, total.masked_fill(bad, torch.nan), out=probs).nan_to_num_(0.0)
    probs[:, :1].masked_fill_(bad, 1.0)
    return probs, limit(weights, settings, offset)


def scale(logits: Tensor, masked: Tensor | None, settings: Settings, filters_make_greedy: bool = False) -> Tensor:
    temperature, top_k, top_p = settings.as_tensors(logits)
    temperature, greedy = divisor(temperature)
    if filters_make_greedy and top_k is not None:
        greedy |= top_k == 1
    if filters_make_greedy and top_p is not None:
        greedy |= top_p <= MIN_TOP_P
    peak, best = logits.max(1, keepdim=True)
    bad = is_bad(peak)
    source = logits if masked is None else _where_top_k_cuts(top_k, masked, logits)
    scaled = logits.new_empty(logits.shape, dtype=torch.float32)
    torch.sub(source, peak.float(), out=scaled).div_(temperature[:, None])
    return scaled.masked_fill_(bad | greedy[:, None], -torch.inf).scatter_(1, best.masked_fill_(bad, 0), 0.0)


def mend(logits: Tensor, masked: Tensor, settings: Settings) -> Tensor:
    masked = _where_top_k_cuts(settings.as_tensors(logits)[1], masked, logits)
    return masked.masked_fill(is_bad(logits.amax(1, keepdim=True)), -torch.inf).contiguous()


def _where_top_k_cuts(top_k: Tensor | None, masked: Tensor, logits: Tensor) -> Tensor:
    if top_k is None:
        return logits
    return masked.where((sanitize_top_k(top_k, logits.shape[1]) < logits.shape[1])[:, None], logits)


def top_k_if_off() -> int:
    return 0


def mask_top_k(logits: Tensor, top_k: Tensor) -> Tensor:
    ordered = logits.sort(descending=True).values
    return logits.masked_fill(logits < ordered.gather(1, top_k.long()[:, None] - 1), -torch.inf)


def softmax(scaled: Tensor) -> Tensor:
    return scaled.softmax(1)


def renorm_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    ordered = probs.sort(descending=True).values
    mass = ordered.cumsum(1, dtype=torch.float64)
    last_kept = (mass[:, :-1] < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    kept = probs.masked_fill(probs < ordered.gather(1, last_kept), 0.0)
    return kept / kept.sum(1, keepdim=True)


def draw(probs: Tensor, top_k: Tensor | None, top_p: Tensor | None, seed: Tensor, offset: Tensor) -> Tensor:
    if not len(probs):  # empty CUDA batches come here too, since FlashInfer cannot launch one
        return probs.new_empty(0, dtype=torch.int32)
    if top_k is not None:
        probs = mask_top_k(probs, top_k).clamp_(min=0.0)
    if top_p is not None:
        probs = renorm_top_p(probs, top_p)
    uniform = torch.from_numpy(_uniforms(seed, offset, len(probs)))[:, None]
    mass = probs.cumsum(1, dtype=torch.float64)
    # The target lies in (0, total], so the first token to reach it has some mass of its own.
    return (mass < (1 - uniform) * mass[:, -1:]).sum(1, dtype=torch.int32)


def draw_soonest(probs: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    return draw(probs, None, None, seed, offset)


def _uniforms(seed: Tensor, offset: Tensor, rows: int) -> np.ndarray:
    """Row r takes number r of its pair's stream, whether the rows share one pair or each has its own."""
    keys = torch.stack(torch.broadcast_tensors(seed, offset), 1).numpy().view(np.uint64)
    if len(keys) == 1:
        return np.random.Generator(np.random.Philox(key=keys[0])).random(rows)
    fours = (np.random.Generator(np.random.Philox(key=key, counter=row // 4)).random(4) for row, key in enumerate(keys))
    return np.array([four[row % 4] for row, four in enumerate(fours)])
