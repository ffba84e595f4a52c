"""What a feature sees of the row that it acts on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.layout import Purpose, RowError


class BadRow(Exception):
    def __init__(self, error: RowError) -> None:
        self.error = error
        self.row = -1  # the logits row, once a walk through the drafts has come to it


@dataclass(frozen=True)
class Context:
    """flags:    the features that are switched on.
    history:  the tokens so far, with `drafts` at their end.
    drafts:   those that lead to this node.
    position: that of the token to be drawn.
    """

    slot: Slot
    flags: int
    history: list[int]
    drafts: list[int]
    position: int

    @property
    def header(self) -> Any:
        return self.slot.header

    def latest(self, count: int) -> list[int]:
        return self.history[max(len(self.history) - count, 0) :]

    def noise(self, purpose: Purpose) -> Noise:
        """What plain decoding draws too is the same at any depth of a draft."""
        header = self.header
        depth = header.epoch if purpose in (Purpose.TARGET, Purpose.XTC) else len(self.drafts)
        return Noise(header.seed, self.position % 2**32, header.sample, purpose, depth)

    def ids(self, at: int, count: int, vocab_size: int) -> Tensor:
        """A list of ids, less those outside the vocabulary, which only an engine can give."""
        ids = torch.from_numpy(self.slot.items(at, count)).long()
        return ids[(ids >= 0) & (ids < vocab_size)]

    def bits(self, at: int, vocab_size: int) -> Tensor:
        return unpack(torch.from_numpy(self.slot.items(at, bitmask_width(vocab_size))), vocab_size)


@dataclass(frozen=True)
class Candidates:
    """The tokens that the filters so far have left. Tokens with equal logits are in the order of their ids.

    row:    every token's logit, in fp32.
    scaled: every token's (logit - maximum) / temperature, in float64.
    """

    row: Tensor
    scaled: Tensor
    ids: Tensor

    def only(self, ids: Tensor) -> "Candidates":
        return Candidates(self.row, self.scaled, ids)

    def logprobs(self) -> Tensor:
        """Of `ids`, among themselves."""
        return self.scaled[self.ids].log_softmax(0)

    def entropy(self) -> float:
        return float(torch.special.entr(self.logprobs().exp()).sum())

    def at_least(self, probability: float) -> "Candidates":
        """Those that are so likely, and the best one's ties."""
        logprobs = self.logprobs()
        return self.only(self.ids[(logprobs.exp() >= probability) | (self.row[self.ids] == self.row[self.ids].max())])

    def best_first(self, count: int | None = None) -> Tensor:
        return self.ids[best_first(self.row[self.ids], len(self.ids) if count is None else count)]


def best_first(row: Tensor, count: int) -> Tensor:
    """The ids of the best `count` finite logits, in the order (logit descending, id ascending)."""
    candidates = row > -torch.inf
    if 0 < count < len(row):
        candidates &= row >= row.topk(count, sorted=False).values.min()
    ids = candidates.nonzero()[:, 0]
    return ids[row[ids].argsort(descending=True, stable=True)][:count]


def finite_bias(bias: Tensor) -> Tensor:
    """A bias of +inf forces its token. It counts as a number that no logit comes near, and that sums can still hold."""
    return bias.masked_fill(bias == torch.inf, 2.0**100)


def unpack(bitmask: Tensor, vocab_size: int) -> Tensor:
    bits = bitmask[: bitmask_width(vocab_size), None] >> torch.arange(32, dtype=torch.int32, device="cpu") & 1
    return bits.flatten()[:vocab_size].bool()
