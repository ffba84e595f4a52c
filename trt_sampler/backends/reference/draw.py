"""The filters and the race, in float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import BadRow, Candidates, Context
from trt_sampler.backends.reference.features import switched_on
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.features import NAMED, Flag, Stage
from trt_sampler.layout import RowError


@dataclass(frozen=True)
class Kept:
    """The final distribution: the kept ids, and their logprobs in float64."""

    ids: Tensor
    logprobs: Tensor

    def dense_logprobs(self, vocab_size: int) -> Tensor:
        return self.logprobs.new_full((vocab_size,), -math.inf).index_put_((self.ids,), self.logprobs)


def keep(row: Tensor, context: Context) -> Kept:
    """The temperature, and then the filters."""
    if context.flags & Flag.TEMPERATURE:
        is_last = context.flags & NAMED["temperature_last"].flag
        candidates = _tempered(row, 1.0 if is_last else context.header.temperature)
        for feature in switched_on(context.flags, Stage.FILTER):
            candidates = feature.keep(candidates, context)
        return Kept(candidates.ids, candidates.logprobs())
    _top(row)
    return Kept(row.argmax()[None], row.new_zeros(1, dtype=torch.float64))


def keep_all(row: Tensor, temperature: float) -> Kept:
    candidates = _tempered(row, temperature)
    return Kept(candidates.ids, candidates.logprobs())


def _tempered(row: Tensor, temperature: float) -> Candidates:
    return Candidates(row, (row.double() - _top(row)) / temperature, (row > -math.inf).nonzero()[:, 0])


def _top(row: Tensor) -> float:
    top = row.max().item()
    if top == -math.inf:
        raise BadRow(RowError.NOTHING_LEFT)
    return top


def race(ids: Tensor, log_weights: Tensor, noise: Noise) -> int:
    """The id with the greatest log weight - log E."""
    if len(ids) == 1:
        return int(ids[0])
    return int(ids[(log_weights - noise.exponentials(ids).log()).argmax()])
