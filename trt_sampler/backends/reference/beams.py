"""One step of beam search for one request, with scores in fp32."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trt_sampler.backends.reference.context import BadRow, best_first
from trt_sampler.backends.reference.node import Node
from trt_sampler.backends.reference.scores import write_scores
from trt_sampler.backends.reference.slot import Slot
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.features.feature import fp32
from trt_sampler.layout import BeamColumn, EarlyStopping, FinishReason, RowError, StatusRow
from trt_sampler.step import StepOutputs


class Candidate(NamedTuple):
    priority: float
    parent: int
    token: int
    cumulative: float
    logprob: float
    finish: int


_CANDIDATE = np.dtype(list(Candidate.__annotations__.items()))  # a wide beam has a million a step


def advance_beams(nodes: list[Node], slots: list[int], first: int, parents: Tensor, out: StepOutputs) -> None:
    """`nodes` has one row for each of the request's slots; `first` is its first entry; `out` has every field."""
    assert out.status is not None
    assert out.beams is not None
    leader, entries = nodes[0].slot, slice(first, first + len(nodes))
    header = leader.header
    step = header.length - header.prompt_length
    width = int(leader.items(header.widths, header.num_widths)[min(step, header.num_widths - 1)])

    by_parent = [np.empty(0, _CANDIDATE)]
    for index, node in enumerate(nodes):
        if node.slot.header.cumulative > -math.inf:
            try:
                by_parent.append(_candidates(node, index, width + header.num_stops))
                write_scores(node, None, out)
            except BadRow as bad:
                out.status[StatusRow.ERROR, first + index] = bad.error
    candidates = np.concatenate(by_parent)
    running = _best(candidates[candidates["finish"] == 0], width)

    ints = out.beams[entries].numpy()
    floats = ints.view(np.float32)
    hypotheses = leader.items(header.hypotheses, len(nodes), np.float32)
    scores = hypotheses[: header.num_hypotheses].tolist()
    for rank, ended in enumerate(_best(candidates, width)):
        if ended.finish:
            scores.append(_score(ended.cumulative, step + 1, header))
            ints[rank, BeamColumn.ENDED_REASON : BeamColumn.ENDED_CUMULATIVE] = (
                ended.finish,
                ended.parent,
                ended.token,
            )
            floats[rank, BeamColumn.ENDED_CUMULATIVE :] = ended.cumulative, ended.logprob, scores[-1]
    scores = sorted(scores, reverse=True)[: len(nodes)]
    hypotheses[: len(scores)], header.num_hypotheses = scores, len(scores)
    finish = _finish_reason(running, scores, step + 1, header)

    for index, node in enumerate(nodes):
        beam = running[index] if index < len(running) else Candidate(0, BEAM_SEARCH_PAD_TOKEN, 0, -math.inf, 0, 0)
        _continue(node.slot, [*nodes[max(beam.parent, 0)].history, beam.token], beam.cumulative, finish)
        if parents.shape[1]:
            parents[slots[index], step] = beam.parent
        out.new_tokens[first + index], out.status[StatusRow.PARENT, first + index] = beam.token, beam.parent
        floats[index, : BeamColumn.ENDED_REASON] = beam.cumulative, beam.logprob
    out.status[StatusRow.COUNT, entries] = int(finish != FinishReason.ERROR)
    out.status[StatusRow.FINISH, entries] = finish


def trace_beams(slots: list[Slot], parents: Tensor, out: Tensor) -> None:
    """`parents` is [beams, steps], or has no columns where the width is 1."""
    for beam, slot in enumerate(slots[: len(out)]):
        header = slot.header
        if header.cumulative > -math.inf:
            path = [0] * header.length
            ancestor = beam
            for step in reversed(range(header.length - header.prompt_length if parents.shape[1] else 0)):
                path[header.prompt_length + step] = ancestor
                ancestor = int(parents[ancestor, step])
            out[beam, : header.length] = out.new_tensor(path[: out.shape[1]])


def _candidates(node: Node, parent: int, count: int) -> np.ndarray:
    header = node.slot.header
    if node.raw.max() == -math.inf:
        raise BadRow(RowError.NOTHING_LEFT)
    logprobs = node.raw.log_softmax(0)
    adjusted = node.adjust(logprobs)
    ids = best_first(adjusted, count)
    totals = adjusted[ids] + header.cumulative
    candidates = np.empty(len(ids), _CANDIDATE)
    candidates["priority"] = (totals + fp32(header.diversity_rate * parent)).numpy()
    candidates["parent"], candidates["token"] = parent, ids.numpy()
    candidates["cumulative"], candidates["logprob"] = totals.numpy(), logprobs[ids].numpy()
    candidates["finish"] = node.slot.finish_reasons(node.history, ids.tolist())
    candidates = candidates[np.isfinite(candidates["priority"])]
    if not len(candidates):
        raise BadRow(RowError.NOTHING_LEFT)
    return candidates


def _best(candidates: np.ndarray, count: int) -> list[Candidate]:
    order = np.argsort(-candidates["priority"], kind="stable")[:count]
    return [Candidate(*fields) for fields in candidates[order].tolist()]


def _score(cumulative: float, length: int, header: Any) -> float:
    return fp32(cumulative / fp32(length**header.length_penalty))


def _finish_reason(running: list[Candidate], scores: list[float], length: int, header: Any) -> int:
    if not running and not scores:
        return FinishReason.ERROR
    longest = header.max_length - header.prompt_length
    reason = FinishReason.LENGTH if length == longest else FinishReason.END_ID
    if not running:
        return reason
    if len(scores) < header.num_beams:
        return 0
    if header.early_stopping == EarlyStopping.NEVER and header.length_penalty > 0:
        length = longest
    hope = _score(max(beam.cumulative for beam in running), length, header)
    return reason if header.early_stopping == EarlyStopping.WHEN_FULL or hope <= scores[-1] else 0


def _continue(slot: Slot, history: list[int], cumulative: float, finish: int) -> None:
    """As in the kernel, the slot takes over only the latest tokens, as far as its features say that they read."""
    start = max(len(history) - 1 - slot.header.lookback, 0)
    slot.tokens(len(history))[start:] = history[start:]
    slot.header.length, slot.header.cumulative, slot.header.finish = len(history), cumulative, finish
