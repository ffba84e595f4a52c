"""Host-to-device copies that never wait for the device."""

import math
import struct
from typing import Any

import numpy as np
import torch

_INLINE_BYTES = 64 * 1024  # CUDA copies this much without waiting, even from memory that is not pinned


def staging(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Host memory to copy from. torch keeps a pinned block out of reuse until its copy is done."""
    pinned = math.prod(shape) * dtype.itemsize > _INLINE_BYTES and device.type == "cuda"
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


def int_staging(shape: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, np.ndarray]:
    """The same for int32, with a view to fill it through. numpy makes a small one in half of torch's time."""
    if 4 * math.prod(shape) > _INLINE_BYTES:
        host = staging(shape, device)
        return host, host.numpy()
    view = np.empty(shape, np.int32)
    return torch.from_numpy(view), view


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    shape = values.shape if isinstance(values, np.ndarray) else (len(values),)
    if dtype is torch.int32:
        host, view = int_staging(shape, device)
    else:
        view = (host := staging(shape, device, dtype)).numpy()
    if dtype is torch.int32 and type(values) is list:
        struct.pack_into(f"{len(values)}i", view.data, 0, *values)  # in half of numpy's time
    else:
        view[...] = values
    return host.to(device, non_blocking=True)


def snapshot(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor on `device` with the values of now, even if the caller then writes to pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        return staging(tensor.shape, device, dtype).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, dtype, non_blocking=device.type == "cuda").contiguous()
