"""From raw logits to those that a draw sees: bias, penalties and bans, all in fp32."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.slot import Slot
from trt_sampler.layout import Flag, RowError, WordKind, bitmask_words


class BadRow(Exception):
    def __init__(self, error: RowError) -> None:
        self.error = error


def require_finite(row: Tensor, error: RowError) -> None:
    if len(row) and not row.max().item() < math.inf:
        raise BadRow(error)


def adjust(row: Tensor, slot: Slot, history: list[int], bitmask: Tensor | None) -> Tensor:
    """Returns a new row, with -inf for banned tokens."""
    row = penalize(add_bias(row, slot), slot, history)
    require_finite(row, RowError.ADJUSTED_NOT_FINITE)
    row[list(banned_ids(slot, history))] = -math.inf
    if slot.header.allowed_at:
        row[~unpack(torch.from_numpy(slot.record[slot.header.allowed_at :]), len(row))] = -math.inf
    if bitmask is not None:
        row[~unpack(bitmask, len(row))] = -math.inf
    return row


def add_bias(row: Tensor, slot: Slot) -> Tensor:
    header = slot.header
    row = row + slot.embedding_bias(len(row)) if header.embedding_bias else row.clone()
    if header.num_biases:
        pairs = torch.from_numpy(slot.section(header.biases_at, 2 * header.num_biases)).view(-1, 2)
        row[pairs[:, 0].long()] += pairs.view(torch.float32)[:, 1]
    return row


def penalize(row: Tensor, slot: Slot, history: list[int]) -> Tensor:
    header = slot.header
    if not header.flags & Flag.PENALTIES:
        return row
    tokens = row.new_tensor(history, dtype=torch.int64)
    seen = tokens[header.repetition_from :].unique()
    values, penalty = row[seen], row.new_tensor(header.repetition_penalty)
    row[seen] = torch.where(values > 0, values / penalty, values * penalty)
    counted, counts = tokens[header.count_from :].unique(return_counts=True)
    row[counted] = row[counted] - counts.float() * header.frequency_penalty - header.presence_penalty
    return row


def banned_ids(slot: Slot, history: list[int]) -> set[int]:
    header = slot.header
    kinds = {WordKind.BAD}
    if len(history) < header.min_length:
        kinds |= {WordKind.END, WordKind.STOP}
    banned = {last for kind, last in slot.completions(history) if kind in kinds}
    if header.ngram:
        size = header.ngram - 1
        tail = history[len(history) - size :]
        banned |= {history[at] for at in range(size, len(history)) if history[at - size : at] == tail}
    return banned


def unpack(bitmask: Tensor, vocab_size: int) -> Tensor:
    bits = bitmask[: bitmask_words(vocab_size), None] >> torch.arange(32, dtype=torch.int32, device="cpu") & 1
    return bits.flatten()[:vocab_size].bool()
