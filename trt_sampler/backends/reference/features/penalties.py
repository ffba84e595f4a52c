"""The repetition penalty, and then the frequency and presence penalties, over the history."""

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    header, tokens = context.header, row.new_tensor(context.history, dtype=torch.int64)
    seen, counts = (
        tokens[max(start, len(tokens) - header.penalty_window) :].bincount(minlength=len(row))
        for start in (header.repetition_from, header.count_from)
    )
    penalize(row, seen > 0, counts, header.repetition_penalty, header.frequency_penalty, header.presence_penalty)


def penalize(row: Tensor, seen: Tensor, counts: Tensor, repetition: float, frequency: float, presence: float) -> None:
    values, penalty, counted = row[seen], row.new_tensor(repetition), counts > 0
    row[seen] = torch.where(values > 0, values / penalty, values * penalty)
    row[counted] = row[counted] - counts[counted].float() * frequency - presence
