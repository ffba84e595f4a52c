"""NVTX ranges around the sampler's calls, for Nsight Systems. They are off unless TRT_SAMPLER_NVTX=1 at import."""

import os
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def ranged(function: Callable[P, T]) -> Callable[P, T]:
    """With the ranges off it returns the function itself, so they cost nothing. A CPU build of torch has no NVTX."""
    if os.environ.get("TRT_SAMPLER_NVTX", "") in ("", "0") or not torch.version.cuda:
        return function
    name = f"trt_sampler.{function.__name__}"

    @wraps(function)
    def in_range(*args: P.args, **kwargs: P.kwargs) -> T:
        torch.cuda.nvtx.range_push(name)
        try:
            return function(*args, **kwargs)
        finally:
            torch.cuda.nvtx.range_pop()

    return in_range
