"""Launching FlashInfer's kernels at start-up: an import proves nothing, since they compile at first use."""

import warnings
from collections.abc import Callable

import torch

from trt_sampler.ops import flashinfer
from trt_sampler.ops.gate import KernelBuildError, diagnose_build_failure, require_flashinfer


def warm_up_flashinfer(
    device: torch.device | str, vocab_size: int, *, on_build_failure: str, needed_by: str | None = None
) -> bool:
    """Build FlashInfer's `sampling` module, and prove it by one draw; return whether that ran.

    A draw takes one block, so it runs on a GPU of any size. On the CPU there is nothing to launch.

    If the module does not build this raises RuntimeError, or with `on_build_failure="warn"` warns once and returns
    False. `needed_by` names a setting that cannot do without FlashInfer, and makes a failure raise either way.
    """
    require_flashinfer()
    device = torch.device(device)
    if device.type != "cuda":
        return True
    try:
        launch_and_wait(lambda: _launch_sampling_module(device, vocab_size), device, needed_by)
    except KernelBuildError as error:
        if on_build_failure != "warn" or needed_by is not None:
            raise
        warnings.warn(f"{error} Going on without FlashInfer's kernels.", RuntimeWarning, stacklevel=3)
        return False
    return True


def launch_and_wait(launch: Callable[[], None], device: torch.device, needed_by: str | None) -> None:
    """Run `launch` to its end on the device. A failure names `needed_by` beside the fix."""
    try:
        launch()
        with diagnose_build_failure():
            torch.cuda.synchronize(device)
    except KernelBuildError as error:
        if needed_by is not None:
            error.args = (f"{error} {needed_by} cannot run without them, whatever on_build_failure says.",)
        raise


def _launch_sampling_module(device: torch.device, vocab_size: int) -> None:
    flashinfer.build()
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    probs = torch.full((1, vocab_size), 1 / vocab_size, dtype=torch.float32, device=device)
    flashinfer.draw(probs, zero, zero)
