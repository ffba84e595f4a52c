"""The same three penalties, from an engine's counts of the output and its bitmask of the prompt."""

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.features.penalties import penalize


def apply(row: Tensor, context: Context) -> None:
    header = context.header
    drafts = row.new_tensor(context.drafts, dtype=torch.int64).bincount(minlength=len(row))
    counts = torch.from_numpy(context.slot.items(header.output_counts, len(row))).clamp(min=0) + drafts
    seen = counts > 0
    if header.prompt_bitmask:
        seen |= context.bits(header.prompt_bitmask, len(row))
    penalize(row, seen, counts, header.count_repetition, header.count_frequency, header.count_presence)
