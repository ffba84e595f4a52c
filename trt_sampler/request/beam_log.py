"""The host's record of a beam search. Steps are stored as they arrive; paths are traced when read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.layout import BeamColumn, FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request.scores import TokenScores, decode_for
from trt_sampler.request.sequence import Sequence
from trt_sampler.step.progress import Progress


@dataclass(frozen=True)
class BeamStep:
    """One request's part of a step's outputs, with a row for each of its slots.

    columns: as in `BeamColumn`.
    scores:  by parent, as rows of `StepOutputs.scores` or already decoded.
    """

    tokens: np.ndarray
    parents: np.ndarray
    columns: np.ndarray
    scores: np.ndarray | dict[int, TokenScores] | None
    is_last: bool

    def floats(self, column: BeamColumn) -> np.ndarray:
        return self.columns.view(np.float32)[:, column]

    def scores_of(self, parent: int, params: SamplingParams) -> TokenScores:
        assert self.scores is not None
        scores = self.scores[parent]
        return scores if isinstance(scores, TokenScores) else decode_for(params, scores.tobytes())


@dataclass(frozen=True)
class PathEnd:
    """The last token of a path."""

    score: float
    cumulative: float
    step: int
    parent: int
    token: int
    logprob: float
    reason: FinishReason | None


class BeamPath:
    """The sequence that leads up to a `PathEnd`. It is read like a `Sequence`."""

    def __init__(self, params: SamplingParams, index: int, steps: list[BeamStep], end: PathEnd) -> None:
        self.params, self.index, self.finish_reason = params, index, end.reason
        self.beam: tuple[float, float] | None = (end.cumulative, end.score)
        self._steps, self._end = steps, end

    def __len__(self) -> int:
        return self._end.step + 1

    def tokens_from(self, start: int) -> list[int]:
        return [token for _, _, token, _ in self._back_to(start)][::-1]

    def scores_from(self, start: int) -> list[TokenScores]:
        """The parent's row knows the best n, but not which was taken."""
        path = self._back_to(start) if self.params.wants_scores else ()
        scores = [replace(step.scores_of(parent, self.params), logprob=logprob) for step, parent, _, logprob in path]
        return scores[::-1]

    def kept_ids_from(self, start: int) -> list[list[int]]:
        return []

    def _back_to(self, start: int) -> Iterator[tuple[BeamStep, int, int, float]]:
        """From the end backwards: each step, with the path's parent, token and logprob in it."""
        end = self._end
        parent, token, logprob = end.parent, end.token, end.logprob
        for at in range(end.step, start - 1, -1):
            step = self._steps[at]
            if at < end.step:
                token, logprob = int(step.tokens[parent]), float(step.floats(BeamColumn.LOGPROB)[parent])
                parent = int(step.parents[parent])
            yield step, parent, token, logprob


Generated = Sequence | BeamPath  # what a `SequenceOutput` reads


class BeamLog:
    """steps:    those that have been delivered. Nothing but an append changes it.
    launched: their count, with those in flight.
    """

    def __init__(
        self, params: SamplingParams, steps: list[BeamStep] | None = None, hypotheses: list[PathEnd] | None = None
    ) -> None:
        self._params = params
        self.steps = steps or []
        self.launched = len(self.steps)
        self._ranked = len(self.steps), hypotheses or []  # how many steps have been searched for them
        self._traced = np.zeros((params.num_slots, 0), np.int32)  # the latest `paths` that had no pending steps

    @property
    def num_rows(self) -> int:
        return self._params.beam_width(self.launched - 1) if self.launched else 1

    def hypotheses(self) -> list[PathEnd]:
        """The best of the paths that have ended."""
        searched, ends = self._ranked
        ended = [end for at in range(searched, len(self.steps)) for end in self._ended(at)]
        self._ranked = len(self.steps), _best(ends + ended, self._params.num_slots) if ended else ends
        return self._ranked[1]

    def best(self, reason: FinishReason | None) -> list[Generated]:
        """The best `n`. Until the search is done, running beams compete too, and carry `reason`."""
        if not self.steps:
            return [Sequence(self._params, 0, [], finish_reason=reason, beam=(0.0, 0.0))]
        ends = self.hypotheses() + ([] if self.steps[-1].is_last else self._running(reason))
        return [BeamPath(self._params, index, self.steps, end) for index, end in enumerate(_best(ends, self._params.n))]

    def paths(self, pending: list[BeamStep]) -> np.ndarray:
        """[slots, steps]: each beam's tokens after the `pending` steps too. A dead beam gets valid ids."""
        steps, known = self.steps + pending, self._traced.shape[1]
        beams = np.arange(self._params.num_slots)
        tokens = np.zeros((len(beams), len(steps)), np.int32)
        for at in reversed(range(known, len(steps))):
            tokens[:, at] = steps[at].tokens[beams]
            beams = steps[at].parents[beams].clip(min=0)
        tokens[:, :known] = self._traced[beams]
        if not pending:
            self._traced = tokens
        return tokens

    def progress(self) -> Progress:
        width = self._params.num_slots
        if not self.steps:
            return Progress([()] * width, cumulatives=[0.0] + [-math.inf] * (width - 1))
        return Progress(
            self.paths([]).tolist(),
            cumulatives=self.steps[-1].floats(BeamColumn.CUMULATIVE).tolist(),
            hypotheses=[end.score for end in self.hypotheses()],
            parents=np.stack([step.parents for step in self.steps], axis=1),
        )

    def _ended(self, at: int) -> Iterator[PathEnd]:
        columns = self.steps[at].columns
        ended = columns[columns[:, BeamColumn.ENDED_REASON] != 0]
        for ints, floats in zip(ended.tolist(), ended.view(np.float32).tolist(), strict=True):
            yield PathEnd(
                floats[BeamColumn.ENDED_SCORE],
                floats[BeamColumn.ENDED_CUMULATIVE],
                at,
                ints[BeamColumn.ENDED_PARENT],
                ints[BeamColumn.ENDED_TOKEN],
                floats[BeamColumn.ENDED_LOGPROB],
                FinishReason(ints[BeamColumn.ENDED_REASON]),
            )

    def _running(self, reason: FinishReason | None) -> list[PathEnd]:
        step, length = self.steps[-1], len(self.steps)
        columns = (step.floats(BeamColumn.CUMULATIVE), step.floats(BeamColumn.LOGPROB), step.parents, step.tokens)
        return [
            PathEnd(total / length**self._params.length_penalty, total, length - 1, parent, token, logprob, reason)
            for total, logprob, parent, token in zip(*(column.tolist() for column in columns), strict=True)
            if parent != BEAM_SEARCH_PAD_TOKEN
        ]


def _best(ends: list[PathEnd], count: int) -> list[PathEnd]:
    return sorted(ends, key=lambda end: -end.score)[:count]
