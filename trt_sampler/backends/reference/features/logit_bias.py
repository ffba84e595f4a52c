"""Adds a bias to a few tokens."""

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context, finite_bias


def apply(row: Tensor, context: Context) -> None:
    header, items = context.header, context.slot.items
    ids, biases = items(header.bias_ids, header.num_biases), items(header.biases, header.num_biases, np.float32)
    known = (ids >= 0) & (ids < len(row))
    row[torch.from_numpy(ids[known]).long()] += finite_bias(torch.from_numpy(biases[known]))
