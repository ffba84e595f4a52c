"""Launching FlashInfer's kernels at start-up: an import proves nothing, since they compile at first use."""

import warnings
from collections.abc import Callable

import torch

from trt_sampler.common.checks import FLOAT_DTYPES
from trt_sampler.ops import flashinfer, stages, unified
from trt_sampler.ops.gate import KernelBuildError, diagnose_build_failure, require_flashinfer


def warm_up_flashinfer(
    device: torch.device | str, vocab_size: int, *, on_build_failure: str, needed_by: str | None = None
) -> bool:
    """Launch what the unified ops and the stages reach without `top_k_max`; return whether it all ran.

    That is FlashInfer's `sampling` module; on the CPU there is nothing to launch. If it does not build this
    raises RuntimeError, or with `on_build_failure="warn"` warns once and returns False. `needed_by` names a
    setting that cannot do without FlashInfer, and makes a failure raise either way.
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
    top_k = torch.full((1,), 2, device=device)
    for dtype in FLOAT_DTYPES:
        logits = torch.zeros(1, vocab_size, dtype=dtype, device=device)
        probs = stages.compute_probs_from_logits(logits, 1.0, top_k, 0.5)
    unified.sampling_from_probs_op(probs, seed=zero, offset=zero)
    unified.top_k_sampling_from_probs_op(probs, top_k, seed=zero, offset=zero)
    unified.top_p_sampling_from_probs_op(probs, 0.5, seed=zero, offset=zero)
