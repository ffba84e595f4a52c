"""The stages before a draw, as ops of their own.

All take rows of shape [rows, vocab] in bf16, fp16 or fp32 with any strides, only read them, never sync and
can be captured in a CUDA graph. A parameter is a number or a tensor of shape [rows] on the rows' device.
They raise ValueError on a wrong shape, dtype, device or number, ImportError without FlashInfer, and
RuntimeError if its kernels do not build.
"""

from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.ops import operators
from trt_sampler.ops.arguments import Temperature, TopK, TopP, checked_filters, checked_rows


def top_k_mask_logits_op(logits: Tensor, top_k: TopK) -> Tensor:
    """A copy of `logits` [rows, vocab] with -inf below each row's k-th largest; its ties stay.

    top_k: an integer or an integer tensor [rows]. None, 0, -1 and k >= vocab switch it off.
    A bad row (NaN, +inf or all -inf) comes out all -inf. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return operators.mask_top_k(logits, checked_filters(logits, top_k=top_k))


def softmax_op(logits: Tensor, temperature: Temperature = None) -> Tensor:
    """fp32 softmax(logits / temperature) of `logits` [rows, vocab].

    temperature: a number or a float tensor [rows]; None is 1. Below GREEDY_TEMPERATURE_THRESHOLD the row
    is one-hot at its lowest best id. A bad row (NaN, +inf or all -inf) is all 0. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return operators.softmax(logits, checked_filters(logits, temperature))


def top_p_renorm_probs_op(probs: Tensor, top_p: TopP) -> Tensor:
    """The most likely tokens of `probs` [rows, vocab] whose mass reaches p, renormalised, in fp32.

    top_p: a number or a float tensor [rows]. None and 1 switch it off. Ties of the last kept token stay.
    A bad row (NaN, infinite, negative or all 0) is all 0. No sync; graph-safe.
    """
    probs = checked_rows("probs", probs)
    return operators.renorm_top_p(probs, checked_filters(probs, top_p=top_p))


def compute_probs_from_logits(logits: Tensor, temperatures: Temperature, top_k: TopK, top_p: TopP) -> Tensor:
    """The fp32 distribution [rows, vocab] that temperature, top-k and then top-p make of `logits`.

    Each parameter is None (off), a number or a tensor [rows]. Both filters keep ties. A greedy row
    (temperature below GREEDY_TEMPERATURE_THRESHOLD, top_k 1 or top_p 0) is one-hot at its lowest best id,
    and a bad row (NaN, +inf or all -inf) is all 0. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    return operators.compute_probs(logits, checked_filters(logits, temperatures, top_k, top_p))


def filter_logits(logits: Tensor, top_k: TopK, top_p: TopP, *, top_k_max: int | None = None) -> Tensor:
    """A copy of `logits` [rows, vocab] with -inf outside what top-k and then top-p keep, ties included.

    top_k, top_p: None (off), a number or a tensor [rows].
    top_k_max:    None or a positive integer. It changes nothing, since the filter needs no bound on k.
    A bad row (NaN, +inf or all -inf) comes out all -inf. No sync; graph-safe.
    """
    logits = checked_rows("logits", logits)
    if top_k_max is not None:
        checks.integer("top_k_max", top_k_max, low=1)
    return operators.filter_logits(logits, checked_filters(logits, None, top_k, top_p))
