"""The two bodies of the fused step: the extension on CUDA, and the reference on the CPU."""

import torch

from trt_sampler.backends.cuda import CudaBackend
from trt_sampler.backends.library import load_extension
from trt_sampler.backends.protocol import Backend, BackendConfig, HostBuffer
from trt_sampler.backends.reference import ReferenceBackend
from trt_sampler.step import SlotTable

__all__ = ["Backend", "BackendConfig", "HostBuffer", "load_extension", "make_backend", "resolve_device"]


def resolve_device(name: str | torch.device) -> torch.device:
    """The device with its index. Raises RuntimeError where the extension cannot run on it."""
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f'device="{name}" needs a GPU, and torch {torch.__version__} finds none. Install a CUDA build of torch '
            'and an NVIDIA driver, or run on the CPU with device="cpu".'
        )
    load_extension()
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f'device="{name}" does not exist: torch finds {torch.cuda.device_count()} GPU(s)')
    return torch.device("cuda", index)


def make_backend(config: BackendConfig, device: torch.device, table: SlotTable | None = None) -> Backend:
    """Without a table it serves only rows that take their settings from columns."""
    return CudaBackend(config, device, table) if device.type == "cuda" else ReferenceBackend(config, table)
