"""NVTX ranges around the sampler's calls, for Nsight Systems. They are off unless TRT_SAMPLER_NVTX=1 at import."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

F = TypeVar("F", bound=Callable)


def ranged(function: F) -> F:
    """With the ranges off it returns the function itself, so they cost nothing. A CPU build of torch has no NVTX."""
    if os.environ.get("TRT_SAMPLER_NVTX", "") in ("", "0") or not torch.version.cuda:
        return function
    return torch.cuda.nvtx.range(f"trt_sampler.{function.__name__}")(function)
