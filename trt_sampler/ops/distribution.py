"""From any rows to probabilities that every kernel can take, by the same steps on either set of bodies.

A bad row comes out certain of token 0. So no kernel meets a NaN, and a token drawn from the result is
always one to which the result gives mass.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD
from trt_sampler.ops import flashinfer
from trt_sampler.ops import twins as reference
from trt_sampler.ops.arguments import MIN_TOP_P
from trt_sampler.ops.gate import require_flashinfer

_CERTAIN_LEAD = 1e4  # a logit this far ahead leaves the others exactly no mass in fp32


class Distribution(NamedTuple):
    probs: Tensor  # fp32 [rows, vocab], dense
    bad: Tensor  # bool [rows]


def bodies_for(rows: Tensor) -> ModuleType:
    """FlashInfer's kernels or their torch twins. The gate holds for both."""
    require_flashinfer()
    return flashinfer if rows.is_cuda and len(rows) else reference


def is_bad(peak: Tensor) -> Tensor:
    """From the rows' maxima: a NaN or +inf in the row, or nothing but -inf."""
    return ~peak.isfinite()


def is_greedy(temperature: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None) -> Tensor:
    greedy = temperature < GREEDY_TEMPERATURE_THRESHOLD
    if top_k is not None:
        greedy |= top_k == 1
    if top_p is not None:
        greedy |= top_p <= MIN_TOP_P
    return greedy


def from_logits(
    bodies: ModuleType,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    greedy: Tensor | None = None,
) -> Distribution:
    """Top-k, then softmax. The rows marked in `greedy` are certain of their lowest best id."""
    peak, best = logits.max(1, keepdim=True)
    bad = is_bad(peak)
    certain = bad if greedy is None else bad | greedy[:, None]
    if top_k is not None:
        logits = bodies.mask_top_k(logits, top_k)
    # With the peak at 0 no temperature can overflow a row. A bad row turns all NaN here, then all 0.
    shifted = logits.new_empty(logits.shape, dtype=torch.float32)
    torch.sub(logits, peak.float().masked_fill(bad, torch.nan), out=shifted)
    shifted.nan_to_num_(0.0, neginf=-torch.inf)
    shifted.scatter_(1, best.masked_fill(bad, 0), certain.float() * _CERTAIN_LEAD)
    return Distribution(bodies.softmax(shifted, temperature.masked_fill(certain[:, 0], 1.0)), bad[:, 0])


def from_weights(weights: Tensor) -> Tensor:
    """Each row over its sum, in fp32. Bad here is a NaN, an infinity, a negative weight or all zeros."""
    total = weights.sum(1, keepdim=True, dtype=torch.float32)
    bad = ~(total.isfinite() & (total > 0) & (weights.amin(1, keepdim=True) >= 0))
    probs = weights.new_empty(weights.shape, dtype=torch.float32)
    torch.div(weights, total.masked_fill(bad, torch.nan), out=probs).nan_to_num_(0.0)
    probs[:, :1].masked_fill_(bad, 1.0)
    return probs
