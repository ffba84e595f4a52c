"""The host's record of a beam search. Steps are stored as they arrive; paths are traced when read."""

import math
from dataclasses import dataclass

import numpy as np

from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.layout import BeamColumn, FinishReason, ScoreColumn
from trt_sampler.params import SamplingParams
from trt_sampler.request.outputs import SequenceOutput
from trt_sampler.state.progress import Progress


@dataclass(frozen=True)
class BeamStep:
    """One request's part of a step's outputs, with a row for each of its slots."""

    tokens: np.ndarray
    parents: np.ndarray
    beams: np.ndarray
    scores: np.ndarray | None


@dataclass(frozen=True)
class _Tip:
    """The last token of a path."""

    score: float
    cumulative: float
    step: int
    parent: int
    token: int
    logprob: float
    reason: FinishReason | None


class BeamLog:
    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self.steps: list[BeamStep] = []
        self.launched = 0
        self._hypotheses: list[_Tip] = []
        self._done = False

    @property
    def num_rows(self) -> int:
        return self._params.beam_width(self.launched - 1) if self.launched else 1

    def add(self, step: BeamStep, *, last: bool) -> None:
        self._done = last
        self.steps.append(step)
        ended = step.beams[step.beams[:, BeamColumn.ENDED_REASON] != 0]
        if not len(ended):
            return
        for ints, floats in zip(ended.tolist(), ended.view(np.float32).tolist(), strict=True):
            self._hypotheses.append(
                _Tip(
                    floats[BeamColumn.ENDED_SCORE],
                    floats[BeamColumn.ENDED_CUMULATIVE],
                    len(self.steps) - 1,
                    ints[BeamColumn.ENDED_PARENT],
                    ints[BeamColumn.ENDED_TOKEN],
                    floats[BeamColumn.ENDED_LOGPROB],
                    FinishReason(ints[BeamColumn.ENDED_REASON]),
                )
            )
        self._hypotheses = _best(self._hypotheses, self._params.num_slots)

    def outputs(self, reason: FinishReason | None) -> list[SequenceOutput]:
        """The best `n`. Until the search is done, running beams compete too, and carry `reason`."""
        if not self.steps:
            empty = SequenceOutput(self._params, 0, [])
            empty.finish_reason, empty._beam = reason, (0.0, 0.0)
            return [empty]
        tips = self._hypotheses if self._done else self._hypotheses + self._running(reason)
        return [self._trace(index, tip) for index, tip in enumerate(_best(tips, self._params.n))]

    def paths(self, pending: list[BeamStep]) -> np.ndarray:
        """[slots, steps]: each beam's tokens after the `pending` steps too. A dead beam gets valid ids."""
        steps = self.steps + pending
        beams = np.arange(self._params.num_slots)
        tokens = np.zeros((len(beams), len(steps)), np.int32)
        for at in reversed(range(len(steps))):
            tokens[:, at] = steps[at].tokens[beams]
            beams = steps[at].parents[beams].clip(min=0)
        return tokens

    def progress(self) -> Progress:
        width = self._params.num_slots
        if not self.steps:
            return Progress([()] * width, cumulatives=[0.0] + [-math.inf] * (width - 1))
        return Progress(
            self.paths([]).tolist(),
            cumulatives=self.steps[-1].beams.view(np.float32)[:, BeamColumn.CUMULATIVE].tolist(),
            hypotheses=[tip.score for tip in self._hypotheses],
            parents=np.stack([step.parents for step in self.steps], axis=1),
        )

    def _running(self, reason: FinishReason | None) -> list[_Tip]:
        step, length = self.steps[-1], len(self.steps)
        floats = step.beams.view(np.float32)[:, [BeamColumn.CUMULATIVE, BeamColumn.LOGPROB]].tolist()
        return [
            _Tip(total / length**self._params.length_penalty, total, length - 1, parent, token, logprob, reason)
            for (total, logprob), parent, token in zip(floats, step.parents.tolist(), step.tokens.tolist(), strict=True)
            if parent != BEAM_SEARCH_PAD_TOKEN
        ]

    def _trace(self, index: int, tip: _Tip) -> SequenceOutput:
        tokens, rows = [], []
        parent, token, logprob = tip.parent, tip.token, tip.logprob
        for at in range(tip.step, -1, -1):
            tokens.append(token)
            scores = self.steps[at].scores
            if scores is not None:
                row = scores[parent].copy()  # the parent's row knows the best n, but not which was taken
                row.view(np.float32)[ScoreColumn.LOGPROB] = logprob
                rows.append(row.tobytes())
            if at:
                before = self.steps[at - 1]
                token, logprob = (
                    int(before.tokens[parent]),
                    before.beams.view(np.float32)[parent, BeamColumn.LOGPROB],
                )
                parent = int(before.parents[parent])
        output = SequenceOutput(self._params, index, tokens[::-1])
        output._rows = rows[::-1]
        output._beam = (tip.cumulative, tip.score)
        output.finish_reason = tip.reason
        return output


def _best(tips: list[_Tip], count: int) -> list[_Tip]:
    return sorted(tips, key=lambda tip: -tip.score)[:count]
