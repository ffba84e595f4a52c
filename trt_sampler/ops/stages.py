"""The stages before a draw, as ops of their own.

All take rows of shape [rows, vocab] in bf16, fp16 or fp32 with any strides, only read them, never sync and
can be captured in a CUDA graph. A parameter is a number or a tensor of shape [rows] on the rows' device.
They raise ValueError on a wrong shape, dtype, device or number, ImportError without FlashInfer, and
RuntimeError if its kernels do not build.
"""

from types import ModuleType

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.ops import cake, distribution
from trt_sampler.ops import twins as reference
from trt_sampler.ops.arguments import (
    Temperature,
    TopK,
    TopP,
    checked_rows,
    temperature_per_row,
    top_k_per_row,
    top_p_per_row,
)


def top_k_mask_logits_op(logits: Tensor, top_k: TopK) -> Tensor:
    """A copy of `logits` [rows, vocab] with -inf below each row's k-th largest; its ties stay.

    top_k: an integer or an integer tensor [rows]. None, 0, -1 and k >= vocab switch it off.
    A bad row (NaN, +inf or all -inf) comes out all -inf. No sync; graph-safe.
    """
    return filter_logits(logits, top_k, None)


def softmax_op(logits: Tensor, temperature: Temperature = None) -> Tensor:
    """fp32 softmax(logits / temperature) of `logits` [rows, vocab].

    temperature: a number or a float tensor [rows]; None is 1. Below GREEDY_TEMPERATURE_THRESHOLD the row
    is one-hot at its lowest best id. A bad row (NaN, +inf or all -inf) is one-hot at 0. No sync; graph-safe.
    """
    return compute_probs_from_logits(logits, temperature, None, None)


def top_p_renorm_probs_op(probs: Tensor, top_p: TopP) -> Tensor:
    """The most likely tokens of `probs` [rows, vocab] whose mass reaches p, renormalised, in fp32.

    top_p: a number or a float tensor [rows]. None and 1 switch it off. Ties of the last kept token stay.
    A bad row (NaN, infinite, negative or all 0) is one-hot at 0. No sync; graph-safe.
    """
    probs = checked_rows("probs", probs)
    bodies, p = distribution.bodies_for(probs), top_p_per_row(top_p, probs)
    probs = distribution.from_weights(probs)
    return probs if p is None else bodies.renorm_top_p(probs, p)


def compute_probs_from_logits(logits: Tensor, temperatures: Temperature, top_k: TopK, top_p: TopP) -> Tensor:
    """The fp32 distribution [rows, vocab] that temperature, top-k and then top-p make of `logits`.

    Each parameter is None (off), a number or a tensor [rows]. Both filters keep ties. A greedy row
    (temperature below GREEDY_TEMPERATURE_THRESHOLD, top_k 1 or top_p 0) is one-hot at its lowest best id,
    and a bad row (NaN, +inf or all -inf) at 0. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return _compute_probs(distribution.bodies_for(logits), logits, temperatures, top_k, top_p)


def compute_probs_in_torch(logits: Tensor, temperatures: Temperature, top_k: TopK, top_p: TopP) -> Tensor:
    """`compute_probs_from_logits` without FlashInfer, on any device. Each filter sorts the rows."""
    return _compute_probs(reference, checked_rows("logits", logits), temperatures, top_k, top_p)


def filter_logits(logits: Tensor, top_k: TopK, top_p: TopP, *, top_k_max: int | None = None) -> Tensor:
    """A copy of `logits` [rows, vocab] with -inf outside what top-k and then top-p keep, ties included.

    top_k, top_p: None (off), a number or a tensor [rows].
    top_k_max:    a promise that 1 <= k <= top_k_max in every row. It lets the call go through Cake, which
                  is built at first use, breaks ties by the lower id, and drops tokens 2^53 times less
                  likely than the best.
    A bad row (NaN, +inf or all -inf) comes out all -inf. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    top_k_max = None if top_k_max is None else checks.integer("top_k_max", top_k_max, low=1)
    bodies = distribution.bodies_for(logits)
    k, p = top_k_per_row(top_k, logits), top_p_per_row(top_p, logits)

    def probs_of(rows: Tensor) -> Tensor:
        return distribution.from_logits(bodies, rows, temperature_per_row(None, rows), None).probs

    dropped = distribution.is_bad(logits.amax(1, keepdim=True))
    if k is not None and top_k_max is not None and cake.serves(logits, top_k_max):
        ids = cake.kept_ids(probs_of(logits), k, p, top_k_max=top_k_max)
        values = logits.gather(1, ids).masked_fill_(dropped, -torch.inf)
        return logits.new_full(logits.shape, -torch.inf).scatter_(1, ids, values)
    if k is not None:
        logits = bodies.mask_top_k(logits, k)
    if p is not None:
        # Where top-p is off, a token whose probability underflows to 0 must stay.
        dropped = dropped | ((bodies.renorm_top_p(probs_of(logits), p) == 0) & (p[:, None] < 1))
    return logits.masked_fill(dropped, -torch.inf)


def _compute_probs(bodies: ModuleType, logits: Tensor, temperatures: Temperature, top_k: TopK, top_p: TopP) -> Tensor:
    t = temperature_per_row(temperatures, logits)
    k, p = top_k_per_row(top_k, logits), top_p_per_row(top_p, logits)
    probs = distribution.from_logits(bodies, logits, t, k, distribution.is_greedy(t, k, p)).probs
    return probs if p is None else bodies.renorm_top_p(probs, p)
