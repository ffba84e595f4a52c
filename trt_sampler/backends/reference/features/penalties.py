"""The repetition penalty, and then the frequency and presence penalties."""

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import Context


def apply(row: Tensor, context: Context) -> None:
    header = context.header
    seen, counts = (_from_counts if header.output_counts else _from_history)(context, len(row))
    counted, penalty = counts > 0, row.new_tensor(header.repetition_penalty)
    by_frequency = counts[counted].float() * header.frequency_penalty
    if header.penalties_first:
        row[counted] -= by_frequency + header.presence_penalty
    row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if not header.penalties_first:
        row[counted] = row[counted] - by_frequency - header.presence_penalty


def _from_history(context: Context, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Whether the repetition penalty covers each token, and how often the other two count it."""
    header, history = context.header, context.history
    seen, counts = (
        _count(history[max(start, len(history) - header.penalty_window) :], vocab_size)
        for start in (header.repetition_from, header.count_from)
    )
    return seen > 0, counts


def _from_counts(context: Context, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The same from an engine's counts of the output, which lack the drafts, and its bitmask of the prompt."""
    header = context.header
    counts = torch.from_numpy(context.slot.items(header.output_counts, vocab_size)).clamp(min=0)
    counts = counts + _count(context.drafts, vocab_size)
    seen = counts > 0
    return seen | context.bits(header.prompt_bitmask, vocab_size) if header.prompt_bitmask else seen, counts


def _count(tokens: list[int], vocab_size: int) -> Tensor:
    """Ids outside the vocabulary, which only an engine can give, are passed over."""
    ids = torch.tensor(tokens, dtype=torch.int64, device="cpu")
    return ids[(ids >= 0) & (ids < vocab_size)].bincount(minlength=vocab_size)
