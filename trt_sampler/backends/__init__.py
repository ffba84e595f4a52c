"""Picks the body that runs a sampler's jobs: the extension on CUDA, the reference on the CPU."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trt_sampler.args import Args
from trt_sampler.backends.cuda import NativeKernels, load_extension
from trt_sampler.backends.reference.kernels import ReferenceKernels
from trt_sampler.step import Job


class Mailbox(Protocol):
    """Brings one step's results to the host. `post` never waits; `collect` waits for that step alone."""

    def post(self, buffer: Tensor) -> None: ...

    def collect(self) -> np.ndarray: ...


class Kernels(Protocol):
    def run(self, job: Job) -> None: ...

    def trace_beams(self, slots: Tensor, out: Tensor) -> None: ...

    def make_mailbox(self, words: int) -> Mailbox: ...


def resolve_device(name: str | torch.device) -> torch.device:
    """The device with its index. Raises RuntimeError where the extension cannot run on it."""
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f'device="{name}" needs a GPU, and torch {torch.__version__} finds none. Install a CUDA build of torch '
            'and an NVIDIA driver, or ask for the reference with device="cpu".'
        )
    load_extension()
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f'device="{name}" does not exist: torch finds {torch.cuda.device_count()} GPU(s)')
    return torch.device("cuda", index)


def make_kernels(args: Args, records: Tensor, beam_parents: Tensor) -> Kernels:
    """Kernels that work on these slot tables, on their device."""
    return (NativeKernels if records.is_cuda else ReferenceKernels)(args, records, beam_parents)
