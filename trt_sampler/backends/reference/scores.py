"""Logprobs, ranks, entropy and the kept set of one draw."""

import math

import torch
from torch import Tensor

from trt_sampler.backends.reference.context import best_first
from trt_sampler.backends.reference.node import Node
from trt_sampler.layout import Score, ScoreColumn
from trt_sampler.step import StepOutputs


def write_scores(node: Node, token: int | None, out: StepOutputs) -> None:
    """`token` is None for a beam's row, which has no token of its own."""
    header, place = node.slot.header, node.place
    flags = header.score_flags
    if out.scores is None or not flags:
        return
    ints, raw = out.scores[place], node.raw
    floats = ints.view(torch.float32)
    if flags & Score.PROCESSED:
        order, logprobs = node.processed, node.kept.dense_logprobs(len(raw))
    else:
        order, logprobs = raw, unprocessed_logprobs(node)

    ints[ScoreColumn.NAMED_AT] = out.named_at
    if token is not None:
        # Relaxed acceptance can emit a draft that is not a greedy row's best token.
        floats[ScoreColumn.LOGPROB] = 0 if flags & Score.PROCESSED and node.greedy else logprobs[token]
        ints[ScoreColumn.RANK] = 1 + (order > order[token]).sum() + (order[:token] == order[token]).sum()
        if flags & Score.RAW_LOGPROB:
            floats[ScoreColumn.RAW_LOGPROB] = _log_softmax(raw, 1.0)[token]
    if flags & Score.ENTROPY:
        floats[ScoreColumn.ENTROPY] = torch.special.entr(logprobs.exp()).sum()
    if flags & Score.KEPT_IDS:
        kept = node.kept
        ints[ScoreColumn.KEPT_COUNT] = len(kept.ids)
        if out.kept_ids is not None:
            ids = best_first(node.processed, min(len(kept.ids), out.kept_ids.shape[1]))
            out.kept_ids[place, : len(ids)], out.kept_ids[place, len(ids) :] = ids, -1

    num_top = min(header.num_top, out.num_top)
    ids = best_first(order, num_top)
    out.top_ids[place, :num_top], out.top_logprobs[place, :num_top] = -1, -math.inf
    out.top_ids[place, : len(ids)], out.top_logprobs[place, : len(ids)] = ids, logprobs[ids]
    named = node.slot.items(header.named_ids, min(header.num_named, out.named_logprobs.shape[1])).tolist()
    out.named_logprobs[place, : len(named)] = logprobs[named]


def unprocessed_logprobs(node: Node) -> Tensor:
    return _log_softmax(node.raw, node.temperature if node.slot.header.score_flags & Score.TEMPERED else 1.0)


def _log_softmax(row: Tensor, temperature: float) -> Tensor:
    if row.max() == -math.inf:  # a processor may have made tokens of such a row drawable
        return row.double()
    return ((row.double() - row.max()) / temperature).log_softmax(0)
