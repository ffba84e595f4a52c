"""A row split by vocabulary: each shard nominates, and every rank elects from all nominations."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.node import Node
from trt_sampler.features import Flag, candidates_needed
from trt_sampler.layout import RowError


def nominate(node: Node, into: Tensor) -> None:
    """Writes (count, error), then (id, logit) pairs.

    The error NOTHING_LEFT marks tokens that min_tokens bans, from a shard that has no others.
    """
    try:
        ids = _nominees(node, len(into) - 1)
    except BadRow as bad:
        into[0, 0], into[0, 1] = 0, 0 if bad.error is RowError.NOTHING_LEFT else bad.error
        return
    into[0, 0], into[0, 1] = len(ids), RowError.NOTHING_LEFT if node.has_yielded and len(ids) else 0
    into[1 : 1 + len(ids), 0] = ids
    into.view(torch.float32)[1 : 1 + len(ids), 1] = node.adjusted[ids]


def elected_row(nominations: Tensor, vocab_size: int) -> Tensor:
    """The row with every token but the nominees banned. It gives the draw of the whole row."""
    errors = [error for error in nominations[:, 0, 1].tolist() if error not in (0, RowError.NOTHING_LEFT)]
    if errors:
        raise BadRow(RowError(min(errors)))
    row = nominations.new_full((vocab_size,), -math.inf, dtype=torch.float32)
    regular = [shard for shard in nominations if shard[0, 0] > 0 and not shard[0, 1]]
    for shard in regular or nominations:
        pairs = shard[1 : 1 + int(shard[0, 0])]
        row[pairs[:, 0].long()] = pairs.view(torch.float32)[:, 1]
    return row


def _nominees(node: Node, room: int) -> Tensor:
    flags = node.context.flags
    count = candidates_needed(flags, node.slot.header.top_k)
    if count is None or count > room:
        raise BadRow(RowError.NEEDS_GATHER)
    if node.greedy or flags & Flag.TOP_K:
        return best_first(node.adjusted, 1 if node.greedy else count)
    best = node.adjusted.argmax()  # it fixes the row's maximum
    return best.new_tensor([node.draw(), int(best)]).unique()
