"""Launching FlashInfer's kernels at start-up: an import proves nothing, since they compile at first use."""

import warnings

import torch

from trt_sampler.ops import flashinfer
from trt_sampler.ops.gate import KernelBuildError, require_flashinfer


def warm_up_flashinfer(device: torch.device | str, vocab_size: int, *, on_build_failure: str) -> bool:
    """Build FlashInfer's `sampling` module, and prove it by one draw; return whether that ran.

    A draw takes one block, so it runs on a GPU of any size. On the CPU there is nothing to launch. If the module does
    not build this raises RuntimeError, or with `on_build_failure="warn"` warns once and returns False.
    """
    require_flashinfer()
    if torch.device(device).type != "cuda":
        return True
    try:
        flashinfer.build()
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        flashinfer.draw(torch.full((1, vocab_size), 1 / vocab_size, dtype=torch.float32, device=device), zero, zero)
        flashinfer.wait(zero.device)
    except KernelBuildError as error:
        if on_build_failure != "warn":
            raise
        warnings.warn(f"{error} Going on without FlashInfer's kernels.", RuntimeWarning, stacklevel=3)
        return False
    return True
