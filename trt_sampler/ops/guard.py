"""The guards on CUDA, each one launch of cpp/kernels/guard.cu. They make any rows and settings safe for FlashInfer.

Rows are not empty, and are only read. A bad row comes out certain of token 0, so no kernel meets a NaN, and a token
drawn from the result is always one to which the result gives mass.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from trt_sampler.backends.library import DTYPES, load_extension
from trt_sampler.ops.arguments import NO_LIMITS, Limits, Settings
from trt_sampler.ops.twins import MIN_TOP_P

_LIMIT, _NORMALIZE, _SCALE, _MEND = range(4)
_GUARD = struct.Struct(f"=qqQ qqQqq QQq {3 * 'Qqqd '} qd Qqq QQQ")  # the kernel's `Guard`


def limit(
    rows: Tensor,
    settings: Settings,
    offset: Tensor | None = None,
    *,
    top_k_if_off: int = 0,
    top_p_if_zero: float = MIN_TOP_P,
) -> Limits:
    """Guards the filters and the offset alone, and reads no row. A k that is off becomes `top_k_if_off`, or vocab."""
    limits = _empty_limits(rows, settings, offset)
    if limits.top_k is not None or limits.top_p is not None or offset is not None:
        _launch(_LIMIT, rows, settings, None, None, False, offset, limits, top_k_if_off, top_p_if_zero)
    return limits


def normalize(weights: Tensor, settings: Settings, offset: Tensor | None = None) -> tuple[Tensor, Limits]:
    """Each row over its sum, in fp32, and what `limit` gives. Bad here is a NaN, an infinity, a negative or all 0."""
    probs, limits = _empty_floats(weights), _empty_limits(weights, settings, offset)
    _launch(_NORMALIZE, _readable(weights), settings, None, probs, False, offset, limits)
    return probs, limits


def scale(logits: Tensor, masked: Tensor | None, settings: Settings, filters_make_greedy: bool = False) -> Tensor:
    """fp32 (logits - maximum) / temperature, which cannot overflow. A greedy row is -inf but for its lowest best id.

    masked:              the dense result of a top-k mask, which takes the place of the rows whose k is on.
    filters_make_greedy: whether k = 1 and p = 0 make a row greedy, as a cold temperature does.
    """
    scaled = _empty_floats(logits)
    _launch(_SCALE, _readable(logits), settings, masked, scaled, filters_make_greedy)
    return scaled


def mend(logits: Tensor, masked: Tensor, settings: Settings) -> Tensor:
    """Overwrites rows of `masked`, which is dense: with -inf where the logits are bad, and with them where k is off."""
    _launch(_MEND, _readable(logits), settings, masked, None)
    return masked


def _launch(
    job: int,
    rows: Tensor,
    settings: Settings,
    masked: Tensor | None,
    out: Tensor | None,
    filters_make_greedy: bool = False,
    offset: Tensor | None = None,
    limits: Limits = NO_LIMITS,
    top_k_if_off: int = 0,
    top_p_if_zero: float = MIN_TOP_P,
) -> None:
    device, (count, width), (temperature, top_k, top_p) = rows.get_device(), rows.shape, settings
    offsets = (0, 0, 0) if offset is None else (offset.data_ptr(), offset.stride()[0], offset.numel())
    guard = _GUARD.pack(
        job, device, torch._C._cuda_getCurrentRawStream(device),
        count, width, rows.data_ptr(), rows.stride()[0], DTYPES[rows.dtype],
        _address(masked), _address(out), filters_make_greedy,
        *_per_row(temperature), *_per_row(0 if top_k is None else top_k), *_per_row(1 if top_p is None else top_p),
        top_k_if_off or width, top_p_if_zero,
        *offsets,
        _address(limits.top_k), _address(limits.top_p), _address(limits.offset),
    )  # fmt: skip
    if error := _function()(guard):
        name = torch.cuda.get_device_name(device)
        raise RuntimeError(f"the CUDA extension failed on {name}: {load_extension().explain(error)}")


@cache
def _function() -> Callable[[bytes], int]:
    extension = load_extension()
    if extension.function("trt_sampler_guard_bytes")() != _GUARD.size:
        raise RuntimeError(f"the CUDA extension is from another version: its Guard differs. Rebuild {extension.path}.")
    return extension.function("trt_sampler_guard", ctypes.c_char_p)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _per_row(value: float | Tensor) -> tuple[int, int, int, float]:
    if isinstance(value, (int, float)):  # a union would be built at every call
        return 0, 0, 0, value
    size = value.element_size()
    return value.data_ptr(), value.stride()[0] * size, size, 0


def _empty_floats(rows: Tensor) -> Tensor:
    if rows.dtype is torch.float32 and rows.stride() == (rows.shape[1], 1):
        return torch.empty_like(rows)  # without keywords it takes half the time
    return torch.empty_like(rows, dtype=torch.float32, memory_format=torch.contiguous_format)


def _empty_limits(rows: Tensor, settings: Settings, offset: Tensor | None) -> Limits:
    return Limits(
        _empty_per_row(settings.top_k, rows, torch.int32),
        _empty_per_row(settings.top_p, rows, torch.float32),
        None if offset is None else torch.empty_like(offset),
    )


def _empty_per_row(value: float | Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Like `empty_like` of any tensor with one dimension, it is contiguous."""
    if value is None:
        return None
    if isinstance(value, Tensor) and value.dtype is dtype:
        return torch.empty_like(value)
    return rows.new_empty(rows.shape[0], dtype=dtype)


def _readable(rows: Tensor) -> Tensor:
    """Where the width allows it, the kernel loads four elements at a time. It knows a stride between rows only."""
    between_rows, within_row = rows.stride()
    is_aligned = rows.shape[1] % 4 or not (between_rows % 4 or rows.data_ptr() % (4 * rows.element_size()))
    return rows if within_row == 1 and is_aligned else rows.clone(memory_format=torch.contiguous_format)
