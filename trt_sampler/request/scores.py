"""A token's scores. They stay in the bytes that the device sent until they are read."""

import math
from collections.abc import Callable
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


NO_SCORES = TokenScores()


def decode(row: bytes, num_top: int, named_ids: tuple[int, ...] = ()) -> TokenScores:
    if not row:
        return NO_SCORES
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


def score_table(params: SamplingParams, rows: list[bytes], decoded: Callable[[int], list[TokenScores]]) -> np.ndarray:
    """A sequence's rows as one int32 `StepOutputs.scores`, just wide enough for `params`, without decoding any.

    A token that was restored or came from elsewhere has an empty row. Only for those is `decoded(0)` asked.
    """
    if not all(rows):
        rows = [row or _encode(params, scores) for row, scores in zip(rows, decoded(0), strict=True)]
    values, sizes = _joined(rows)  # each row is as wide as the widest request of its step needed
    starts = (sizes.cumsum() - sizes)[:, None]
    table = values[starts + np.arange(ScoreColumn.TOP + 2 * (params.logprobs or 0))]
    named = starts + table[:, ScoreColumn.NAMED_AT, None] + np.arange(len(params.logprob_token_ids or ()))
    return np.hstack([table, values[named]])


def kept_table(rows: list[bytes]) -> np.ndarray:
    """Rows of kept ids as one int32 table, padded with -1 to the longest."""
    values, sizes = _joined(rows)
    table = np.full((len(rows), sizes.max(initial=0)), -1, np.int32)
    table[np.arange(table.shape[1]) < sizes[:, None]] = values
    return table


def _joined(rows: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """All of the rows' int32 values, and how many each row has."""
    return np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64, len(rows)) // 4


def _encode(params: SamplingParams, scores: TokenScores) -> bytes:
    """The row that `decode_for` would turn into these scores."""
    named_ids, named_at = params.logprob_token_ids or (), ScoreColumn.TOP + 2 * (params.logprobs or 0)
    ints = np.zeros(named_at + len(named_ids), np.int32)
    floats = ints.view(np.float32)
    floats[[ScoreColumn.LOGPROB, ScoreColumn.RAW_LOGPROB]] = scores.logprob, scores.raw_logprob
    floats[ScoreColumn.ENTROPY] = scores.entropy
    ints[[ScoreColumn.RANK, ScoreColumn.KEPT_COUNT, ScoreColumn.NAMED_AT]] = scores.rank, scores.kept_count, named_at
    top = iter((scores.top or {}).items())
    for at in range(ScoreColumn.TOP, named_at, 2):
        ints[at], floats[at + 1] = next(top, (-1, -math.inf))
    floats[named_at:] = [scores.named.get(token, math.nan) for token in named_ids]
    return ints.tobytes()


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
                self._known[at] = NO_SCORES if error else decode(row.tobytes(), self._num_top)
        self._pending.clear()
        return self._known
