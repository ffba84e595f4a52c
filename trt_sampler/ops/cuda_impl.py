"""The ops on CUDA tensors: FlashInfer's kernels, each behind a guard or the fused filter.

FlashInfer must never meet a bad row. So the launch in front of it writes a stand-in, which is certain of token 0, and
flags the row. A launch behind it then turns the results of flagged rows into -1 and zeros.
"""

import torch
from torch import Tensor

from trt_sampler.backends.protocol import ForDraw
from trt_sampler.backends.slotless import backend_for
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.features import flags_of
from trt_sampler.layout import Ties
from trt_sampler.ops import flashinfer, guard, torch_impl
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.step import columns

_FLAGS = columns.of(flags=flags_of(lambda feature: feature.name in FilterArgs._fields))


def mask_top_k(logits: Tensor, filters: FilterArgs) -> Tensor:
    top_k = filters.top_k
    if top_k is None or not flashinfer.can_mask_top_k(logits):
        return filter_logits(logits, filters)
    if_off = flashinfer.top_k_if_off()
    is_safe = isinstance(top_k, int) or (not if_off and top_k.dtype is torch.int32 and top_k.is_contiguous())
    masked = flashinfer.mask_top_k(logits, top_k if is_safe else guard.limit(logits, filters, None, if_off).top_k)
    guard.mask_bad_rows(logits, masked, top_k)
    return masked


def filter_logits(logits: Tensor, filters: FilterArgs) -> Tensor:
    if logits.shape[1] > MAX_VOCAB_SIZE:
        return torch_impl.filter_logits(logits, filters)
    return _fused_filter(logits, filters, Ties.ALL_KEPT, as_probs=False)


def softmax(logits: Tensor, filters: FilterArgs) -> Tensor:
    scaled, is_bad = guard.scale(logits, filters.temperature)
    probs = flashinfer.softmax(scaled)
    guard.mark_bad_rows(is_bad, None, probs)
    return probs


def compute_probs(logits: Tensor, filters: FilterArgs) -> Tensor:
    if logits.shape[1] > MAX_VOCAB_SIZE:
        return torch_impl.compute_probs(logits, filters)
    return _fused_filter(logits, filters, Ties.KEPT, as_probs=True)


def renorm_top_p(weights: Tensor, filters: FilterArgs) -> Tensor:
    probs, is_bad, limits = guard.normalize(weights, filters)
    if limits.top_p is not None:
        probs = flashinfer.renorm_top_p(probs, limits.top_p)
    guard.mark_bad_rows(is_bad, None, probs)
    return probs


def draw_from_probs(weights: Tensor, filters: FilterArgs, seed: Tensor, offset: Tensor, check_nan: bool) -> Tensor:
    if not check_nan:
        return flashinfer.draw(weights, seed, *guard.limit(weights, filters, offset))
    probs, is_bad, limits = guard.normalize(weights, filters, offset)
    tokens = flashinfer.draw(probs, seed, *limits)
    guard.mark_bad_rows(is_bad, tokens, None)
    return tokens


def draw_from_logits(
    logits: Tensor, filters: FilterArgs, seed: Tensor, offset: Tensor, filters_make_greedy: bool
) -> tuple[Tensor, Tensor]:
    if logits.shape[1] > MAX_VOCAB_SIZE:
        probs = torch_impl.compute_probs(logits, filters, filters_make_greedy)
        return draw_from_probs(probs, FilterArgs(), seed, offset, True), probs
    is_bad, (first_numbers, _, _) = guard.scratch(logits, FilterArgs(), offset)
    assert first_numbers is not None
    ties = Ties.KEPT if filters_make_greedy else Ties.ALL_KEPT
    probs = _fused_filter(logits, filters, ties, True, offset, ForDraw(is_bad, first_numbers))
    tokens = flashinfer.draw_soonest(probs, seed, first_numbers)
    guard.mark_bad_rows(is_bad, tokens, probs)
    return tokens, probs


def _fused_filter(
    logits: Tensor,
    filters: FilterArgs,
    ties: Ties,
    as_probs: bool,
    offset: Tensor | None = None,
    for_draw: ForDraw | None = None,
) -> Tensor:
    logits, (temperature, top_k, top_p) = logits if logits.stride()[1] == 1 else logits.contiguous(), filters
    fields = _FLAGS + columns.of(seed=offset, temperature=temperature, top_k=top_k, top_p=1 if top_p is None else top_p)
    out = guard.empty_rows(logits, torch.float32 if as_probs else logits.dtype)
    backend_for(logits.device, logits.shape[1]).filter_rows(logits, fields, out, ties, as_probs, for_draw)
    return out
