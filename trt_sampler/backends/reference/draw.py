"""The filters and the race, in float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_sampler.backends.reference.adjust import BadRow
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.layout import RowError, WordKind, is_greedy


@dataclass(frozen=True)
class Filters:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return is_greedy(self.temperature, self.top_k, self.top_p, self.min_p)

    @classmethod
    def of(cls, slot: Slot, history: list[int]) -> "Filters":
        header = slot.header
        top_p = header.top_p
        if header.top_p_decay:
            resets = {last for kind, _, last in slot.words() if kind is WordKind.TOP_P_RESET}
            latest_first = history[header.prompt_length :][::-1]
            steps = next((at for at, token in enumerate(latest_first) if token in resets), len(latest_first))
            top_p = max(top_p * header.top_p_decay**steps, header.top_p_min, 1e-30)  # never greedy
        return cls(header.temperature, header.top_k, top_p, header.min_p)


@dataclass(frozen=True)
class Kept:
    """The final distribution: the kept ids, and their logprobs in float64."""

    ids: Tensor
    logprobs: Tensor

    def dense_logprobs(self, vocab_size: int) -> Tensor:
        return self.logprobs.new_full((vocab_size,), -math.inf).index_put_((self.ids,), self.logprobs)


def best_first(row: Tensor, count: int) -> Tensor:
    """The ids of the best `count` finite logits, in the order (logit descending, id ascending)."""
    candidates = row > -math.inf
    if 0 < count < len(row):
        candidates &= row >= row.topk(count, sorted=False).values.min()
    ids = candidates.nonzero()[:, 0]
    return ids[row[ids].argsort(descending=True, stable=True)][:count]


def keep(row: Tensor, filters: Filters) -> Kept:
    """Temperature, then min-p, top-k and top-p."""
    top = row.max().item()
    if top == -math.inf:
        raise BadRow(RowError.NOTHING_LEFT)
    if filters.greedy:
        return Kept(row.argmax()[None], row.new_zeros(1, dtype=torch.float64))
    if filters.top_k > 0 or filters.top_p < 1:
        ids = best_first(row, filters.top_k if filters.top_k > 0 else len(row))
    else:
        ids = (row > -math.inf).nonzero()[:, 0]
    scaled = (row[ids].double() - top) / filters.temperature
    if filters.min_p > 0:
        likely = scaled >= math.log(filters.min_p)
        ids, scaled = ids[likely], scaled[likely]
    if filters.top_p < 1:
        mass = scaled.exp().cumsum(0)
        count = 1 + int((mass < filters.top_p * mass[-1]).sum())
        ids, scaled = ids[:count], scaled[:count]
    return Kept(ids, scaled.log_softmax(0))


def race(ids: Tensor, log_weights: Tensor, noise: Noise) -> int:
    """The id with the greatest log weight - log E."""
    if len(ids) == 1:
        return int(ids[0])
    return int(ids[(log_weights - noise.exponentials(ids).log()).argmax()])
