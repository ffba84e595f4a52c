"""Tensors that pass from one of an op's launches to the next. Allocating one takes a third of a launch's host time."""

from collections.abc import Callable
from functools import lru_cache
from threading import get_ident
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def reused(allocate: Callable[..., T]) -> Callable[..., T]:
    """Turns `allocate(device, *sizes)` into a function of `(rows, *sizes)`, whose result the next op may overwrite.

    One thread's launches on one stream run in order, so its ops can share scratch. Only the default stream does so: on
    any other, a CUDA graph may be captured or warmed up, and would own the memory.
    """
    kept = lru_cache(maxsize=64)(lambda thread, *arguments: allocate(*arguments))

    def scratch(rows: Tensor, *sizes: int) -> T:
        if rows.is_cuda and not torch._C._cuda_getCurrentRawStream(rows.get_device()):
            return kept(get_ident(), rows.device, *sizes)
        return allocate(rows.device, *sizes)

    return scratch
