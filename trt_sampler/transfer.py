"""Host-to-device copies that never wait for the device."""

from typing import Any

import numpy as np
import torch


def staging(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Host memory to copy from. torch keeps a pinned block out of reuse until its copy is done."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    shape = values.shape if isinstance(values, np.ndarray) else (len(values),)
    host = staging(shape, device, dtype)
    host.numpy()[...] = values
    return host.to(device, non_blocking=True)
