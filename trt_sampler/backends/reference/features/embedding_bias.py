"""Adds a bias to every token."""

import ctypes

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context, finite_bias


def apply(row: Tensor, context: Context) -> None:
    bias = (ctypes.c_float * len(row)).from_address(context.header.embedding_bias)
    row += finite_bias(torch.frombuffer(bias, dtype=torch.float32))
