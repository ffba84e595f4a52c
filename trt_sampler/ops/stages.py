"""The stages before a draw, as ops of their own.

All take rows of shape [rows, vocab] in bf16, fp16 or fp32 with any strides, only read them, never sync and
can be captured in a CUDA graph. A parameter is a number or a tensor of shape [rows] on the rows' device.
They raise ValueError on a wrong shape, dtype, device or number, ImportError without FlashInfer, and
RuntimeError if its kernels do not build.
"""

from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.layout import Ties
from trt_sampler.ops import cake
from trt_sampler.ops.arguments import FilterArgs, Temperature, TopK, TopP, checked_filters, checked_rows
from trt_sampler.ops.backend import ops_backend
from trt_sampler.ops.operators import fake_logits, fake_probs, operator


def top_k_mask_logits_op(logits: Tensor, top_k: TopK) -> Tensor:
    """A copy of `logits` [rows, vocab] with -inf below each row's k-th largest; its ties stay.

    top_k: an integer or an integer tensor [rows]. None, 0, -1 and k >= vocab switch it off.
    A bad row (NaN, +inf or all -inf) comes out all -inf. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return _mask_top_k(logits, checked_filters(logits, top_k=top_k))


def softmax_op(logits: Tensor, temperature: Temperature = None) -> Tensor:
    """fp32 softmax(logits / temperature) of `logits` [rows, vocab].

    temperature: a number or a float tensor [rows]; None is 1. Below GREEDY_TEMPERATURE_THRESHOLD the row
    is one-hot at its lowest best id. A bad row (NaN, +inf or all -inf) is all 0. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return _softmax(logits, checked_filters(logits, temperature))


def top_p_renorm_probs_op(probs: Tensor, top_p: TopP) -> Tensor:
    """The most likely tokens of `probs` [rows, vocab] whose mass reaches p, renormalised, in fp32.

    top_p: a number or a float tensor [rows]. None and 1 switch it off. Ties of the last kept token stay.
    A bad row (NaN, infinite, negative or all 0) is all 0. No sync; graph-safe.
    """
    probs = checked_rows("probs", probs)
    return _renorm_top_p(probs, checked_filters(probs, top_p=top_p))


def compute_probs_from_logits(logits: Tensor, temperatures: Temperature, top_k: TopK, top_p: TopP) -> Tensor:
    """The fp32 distribution [rows, vocab] that temperature, top-k and then top-p make of `logits`.

    Each parameter is None (off), a number or a tensor [rows]. Both filters keep ties. A greedy row
    (temperature below GREEDY_TEMPERATURE_THRESHOLD, top_k 1 or top_p 0) is one-hot at its lowest best id,
    and a bad row (NaN, +inf or all -inf) is all 0. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return _compute_probs(logits, checked_filters(logits, temperatures, top_k, top_p))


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
    return _filter_logits(logits, checked_filters(logits, None, top_k, top_p), top_k_max)


@operator("mask_top_k", fake_logits)
def _mask_top_k(logits: Tensor, filters: FilterArgs) -> Tensor:
    return ops_backend(logits).mask_top_k(logits, filters)


@operator("softmax", fake_probs)
def _softmax(logits: Tensor, filters: FilterArgs) -> Tensor:
    return ops_backend(logits).softmax(logits, filters)


@operator("renorm_top_p", fake_probs)
def _renorm_top_p(weights: Tensor, filters: FilterArgs) -> Tensor:
    return ops_backend(weights).renorm_top_p(weights, filters)


@operator("compute_probs", fake_probs)
def _compute_probs(logits: Tensor, filters: FilterArgs) -> Tensor:
    return ops_backend(logits).compute_probs(logits, filters, Ties.KEPT)


@operator("filter_logits", fake_logits, ", int? top_k_max")
def _filter_logits(logits: Tensor, filters: FilterArgs, top_k_max: int | None) -> Tensor:
    if filters.top_k is not None and top_k_max is not None and cake.serves(logits, top_k_max):
        return cake.filter_logits(logits, filters, top_k_max)
    return ops_backend(logits).filter_logits(logits, filters)
