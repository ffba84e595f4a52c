"""The guards, each one launch of cpp/kernels/guard.cu. They make any rows and filters safe for FlashInfer.

Rows are on CUDA, are not empty, and are only read. `is_bad` is int32 [rows], with 1 for a row that was replaced by one
that is certain of token 0. It and the `Limits` are scratch, which the thread's next op may overwrite.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.backends.launcher import Fields, Launcher, PreparedLaunch
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.ops.scratch import reused

_LIMIT, _NORMALIZE, _SCALE, _MASK_BAD_ROWS, _MARK_BAD_ROWS = range(5)
# The arguments of a launch, in order, and the fields of the kernel's `Guard` that each fills.
_ARGUMENTS = (
    Fields("job"),
    Fields("rows", dtype="dtype", shape=("num_rows", "width"), strides=("stride",)),
    Fields("out"),
    Fields("is_bad", shape=("num_rows",)),
    Fields("tokens"),
    Fields("temperatures", number="temperature", strides=("temperature_stride",)),
    Fields("top_ks", number="top_k", strides=("top_k_stride",), is_wide="top_ks_are_wide"),
    Fields("top_ps", number="top_p", strides=("top_p_stride",)),
    Fields("offsets", shape=("num_offsets",), strides=("offset_stride",)),
    Fields("first_numbers"),
    Fields("safe_top_k"),
    Fields("safe_top_p"),
    Fields("top_k_if_off"),
)


class Limits(NamedTuple):
    """What a guard makes of the offset and the filters: dense tensors whose values FlashInfer's kernels survive.

    first_numbers: int64, like the offset: how many random numbers come before the draw's own.
    top_k:         int32 [rows], in [1, vocab].
    top_p:         fp32 [rows], between 0 and 1, or far above 1 where it is off.
    """

    first_numbers: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None


def limit(rows: Tensor, filters: FilterArgs, offset: Tensor | None = None, top_k_if_off: int = 0) -> Limits:
    """Guards the filters and the offset alone, and reads no row. A k that is off becomes `top_k_if_off`, or vocab."""
    _, limits = scratch(rows, filters, offset)
    _launch(rows.get_device())(_LIMIT, rows, None, None, None, *filters, offset, *limits, top_k_if_off)
    return limits


def normalize(weights: Tensor, filters: FilterArgs, offset: Tensor | None = None) -> tuple[Tensor, Tensor, Limits]:
    """Each row over its sum in fp32, `is_bad`, and what `limit` gives."""
    probs, (is_bad, limits) = empty_rows(weights, torch.float32), scratch(weights, filters, offset)
    _launch(weights.get_device())(_NORMALIZE, _readable(weights), probs, is_bad, None, *filters, offset, *limits)
    return probs, is_bad, limits


def scale(logits: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
    """fp32 (logits - maximum) / temperature, and `is_bad`. A greedy row is -inf but for its lowest best id."""
    scaled, (is_bad, _) = empty_rows(logits, torch.float32), _scratch(logits, logits.shape[0], 0, False, False)
    _launch(logits.get_device())(_SCALE, _readable(logits), scaled, is_bad, None, temperature)
    return scaled, is_bad


def mask_bad_rows(logits: Tensor, masked: Tensor, top_k: int | Tensor) -> None:
    """Overwrites rows of `masked`, which is dense: with -inf where the logits are bad, and with them where k is off."""
    _launch(logits.get_device())(_MASK_BAD_ROWS, _readable(logits), masked, None, None, None, top_k)


def mark_bad_rows(is_bad: Tensor, tokens: Tensor | None, probs: Tensor | None) -> None:
    """Turns what FlashInfer made of the stand-ins into token -1, and into zeros in dense fp32 probabilities."""
    _launch(is_bad.get_device())(_MARK_BAD_ROWS, probs, probs, is_bad, tokens)


def empty_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if rows.dtype is dtype and rows.stride() == (rows.shape[1], 1):
        return torch.empty_like(rows)  # without keywords it takes half the time
    return torch.empty_like(rows, dtype=dtype, memory_format=torch.contiguous_format)


def scratch(rows: Tensor, filters: FilterArgs, offset: Tensor | None = None) -> tuple[Tensor, Limits]:
    """Room for `is_bad`, and for the `Limits` of what is given."""
    num_offsets = 0 if offset is None else offset.numel()
    return _scratch(rows, rows.shape[0], num_offsets, filters.top_k is not None, filters.top_p is not None)


@reused
def _scratch(device: torch.device, count: int, num_offsets: int, has_k: bool, has_p: bool) -> tuple[Tensor, Limits]:
    return torch.empty(count, dtype=torch.int32, device=device), Limits(
        torch.empty(num_offsets, dtype=torch.int64, device=device) if num_offsets else None,
        torch.empty(count, dtype=torch.int32, device=device) if has_k else None,
        torch.empty(count, dtype=torch.float32, device=device) if has_p else None,
    )


@cache
def _launch(device: int) -> PreparedLaunch:
    launcher = Launcher(device)
    return launcher.prepare(launcher.extension.guard, launcher.extension.Guard(), _ARGUMENTS)


def _readable(rows: Tensor) -> Tensor:
    """Where the width allows it, the kernel loads four elements at a time. It knows a stride between rows only."""
    between_rows, within_row = rows.stride()
    is_aligned = rows.shape[1] % 4 or not (between_rows % 4 or rows.data_ptr() % (4 * rows.element_size()))
    return rows if within_row == 1 and is_aligned else rows.clone(memory_format=torch.contiguous_format)
