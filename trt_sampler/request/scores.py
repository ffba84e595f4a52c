"""A token's scores. They stay in the bytes that the device sent until they are read."""

import math
from dataclasses import dataclass, field

import numpy as np

from trt_sampler.layout import ScoreColumn
from trt_sampler.params import SamplingParams
from trt_sampler.step import StepOutputs


@dataclass(frozen=True)
class TokenScores:
    """One decoded row of `StepOutputs.scores`. The defaults are those of a token whose logits were never seen."""

    logprob: float = math.nan
    raw_logprob: float = math.nan
    rank: int = 0
    entropy: float = math.nan
    kept_count: int = 0
    top: dict[int, float] | None = None
    named: dict[int, float] = field(default_factory=dict)

    def top_with(self, token: int) -> dict[int, float]:
        """The best tokens, and then this one if it is not among them."""
        return {} if self.top is None else {**self.top, token: self.top.get(token, self.logprob)}


UNSEEN = TokenScores()


def decode(row: bytes, num_top: int, named_ids: tuple[int, ...] = ()) -> TokenScores:
    if not row:
        return UNSEEN
    ints, floats = np.frombuffer(row, np.int32).tolist(), np.frombuffer(row, np.float32).tolist()
    pairs = range(ScoreColumn.TOP, ScoreColumn.TOP + 2 * num_top, 2)
    return TokenScores(
        floats[ScoreColumn.LOGPROB],
        floats[ScoreColumn.RAW_LOGPROB],
        ints[ScoreColumn.RANK],
        floats[ScoreColumn.ENTROPY],
        ints[ScoreColumn.KEPT_COUNT],
        {ints[at]: floats[at + 1] for at in pairs if ints[at] >= 0},
        dict(zip(named_ids, floats[ints[ScoreColumn.NAMED_AT] :], strict=False)),
    )


def decode_for(params: SamplingParams, row: bytes) -> TokenScores:
    return decode(row, params.logprobs or 0, tuple(params.logprob_token_ids or ()))


class PromptScores:
    """A prompt's scores. They stay on the device until they are first read, which waits for it."""

    def __init__(self, num_top: int, known: dict[int, TokenScores] | None = None) -> None:
        self._num_top = num_top
        self._pending: list[tuple[int, StepOutputs]] = []
        self._known = known or {}

    def add(self, first_position: int, out: StepOutputs) -> None:
        self._pending.append((first_position, out))

    def by_position(self) -> dict[int, TokenScores]:
        for first, out in self._pending:
            assert out.scores is not None
            for at, (row, error) in enumerate(zip(out.scores.cpu().numpy(), out.errors.tolist(), strict=True), first):
                self._known[at] = UNSEEN if error else decode(row.tobytes(), self._num_top)
        self._pending.clear()
        return self._known
