"""Logprobs, ranks, entropy and the kept set of one draw."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trt_sampler.backends.reference.draw import Filters, Kept, best_first
from trt_sampler.backends.reference.node import Node
from trt_sampler.layout import Flag, ScoreColumn
from trt_sampler.step import StepOutputs


def write_node_scores(node: Node, token: int | None, out: StepOutputs) -> None:
    header = node.slot.header
    if out.scores is not None and header.flags & (Flag.LOGPROBS | Flag.RAW_LOGPROB | Flag.ENTROPY | Flag.KEPT_IDS):
        named = node.slot.section(header.named_at, header.num_named).tolist()
        write_scores(
            out,
            node.place,
            header.flags,
            node.filters,
            node.raw,
            lambda: (node.adjusted, node.kept),
            token,
            header.num_top,
            named,
        )


def write_scores(
    out: StepOutputs,
    place: int,
    flags: int,
    filters: Filters,
    raw: Tensor,
    processed: Callable[[], tuple[Tensor, Kept]],
    token: int | None,
    num_top: int,
    named: list[int],
) -> None:
    """`token` is None for a beam's row, which has no token of its own."""
    assert out.scores is not None
    ints = out.scores[place]
    floats = ints.view(torch.float32)
    order = raw
    if flags & Flag.PROCESSED:
        order, kept = processed()
        logprobs = kept.dense_logprobs(len(raw))
    else:
        logprobs = _log_softmax(raw, filters.temperature if flags & Flag.TEMPERED and not filters.greedy else 1.0)

    ints[ScoreColumn.NAMED_AT] = out.named_at
    if token is not None:
        # Relaxed acceptance can emit a draft that is not a greedy row's best token.
        floats[ScoreColumn.LOGPROB] = 0 if flags & Flag.PROCESSED and filters.greedy else logprobs[token]
        ints[ScoreColumn.RANK] = 1 + (order > order[token]).sum() + (order[:token] == order[token]).sum()
        if flags & Flag.RAW_LOGPROB:
            floats[ScoreColumn.RAW_LOGPROB] = _log_softmax(raw, 1.0)[token]
    if flags & Flag.ENTROPY:
        floats[ScoreColumn.ENTROPY] = torch.special.entr(logprobs.exp()).sum()
    if flags & Flag.KEPT_IDS:
        adjusted, kept = processed()
        ints[ScoreColumn.KEPT_COUNT] = len(kept.ids)
        if out.kept_ids is not None:
            ids = best_first(adjusted, min(len(kept.ids), out.kept_ids.shape[1]))
            out.kept_ids[place, : len(ids)] = ids

    num_top = min(num_top, out.num_top)
    ids = best_first(order, num_top)
    out.top_ids[place, :num_top], out.top_logprobs[place, :num_top] = -1, -math.inf
    out.top_ids[place, : len(ids)], out.top_logprobs[place, : len(ids)] = ids, logprobs[ids]
    named = named[: out.named_logprobs.shape[1]]
    out.named_logprobs[place, : len(named)] = logprobs[named]


def _log_softmax(row: Tensor, temperature: float) -> Tensor:
    if row.max() == -math.inf:  # a processor may have made tokens of such a row drawable
        return row.double()
    return ((row.double() - row.max()) / temperature).log_softmax(0)
