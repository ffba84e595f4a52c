"""A row split by vocabulary: each shard nominates, and every rank elects from all nominations."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.adjust import BadRow
from trt_sampler.backends.reference.draw import best_first
from trt_sampler.backends.reference.node import Node
from trt_sampler.layout import Flag, RowError


def nominate(node: Node, into: Tensor) -> None:
    """Writes (count, error), then (id, logit) pairs."""
    try:
        ids = _nominees(node, len(into) - 1)
    except BadRow as bad:
        into[0, 0], into[0, 1] = 0, 0 if bad.error is RowError.NOTHING_LEFT else bad.error
        return
    into[0, 0], into[0, 1] = len(ids), 0
    into[1 : 1 + len(ids), 0] = ids
    into.view(torch.float32)[1 : 1 + len(ids), 1] = node.adjusted[ids]


def elected_row(nominations: Tensor, vocab_size: int) -> Tensor:
    """The row with every token but the nominees banned. It gives the draw of the whole row."""
    errors = [error for error in nominations[:, 0, 1].tolist() if error]
    if errors:
        raise BadRow(RowError(min(errors)))
    row = nominations.new_full((vocab_size,), -math.inf, dtype=torch.float32)
    for shard in nominations:
        pairs = shard[1 : 1 + int(shard[0, 0])]
        row[pairs[:, 0].long()] = pairs.view(torch.float32)[:, 1]
    return row


def _nominees(node: Node, room: int) -> Tensor:
    filters = node.filters
    unfiltered = filters.top_k <= 0 and filters.top_p >= 1 and filters.min_p <= 0
    if node.slot.header.flags & Flag.BEAM or not (filters.greedy or unfiltered or 0 < filters.top_k <= room):
        raise BadRow(RowError.NEEDS_GATHER)
    if filters.greedy or not unfiltered:
        return best_first(node.adjusted, 1 if filters.greedy else filters.top_k)
    best = node.adjusted.argmax()  # it fixes the row's maximum
    return best.new_tensor([node.draw(), int(best)]).unique()
