"""What a request has generated. Scores stay in the bytes that the device sent until they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trt_sampler.layout import FinishReason, ScoreColumn
from trt_sampler.params import SamplingParams
from trt_sampler.step import StepOutputs

T = TypeVar("T")


@dataclass(frozen=True)
class KeptSet:
    """The tokens that one draw chose among: the best `Args.max_kept_ids` of them, and their true count."""

    ids: list[int]
    count: int

    @property
    def overflow(self) -> bool:
        return self.count > len(self.ids)


@dataclass(frozen=True)
class TokenScores:
    """One decoded row of `StepOutputs.scores`."""

    logprob: float
    raw_logprob: float
    rank: int
    entropy: float
    kept_count: int
    top: dict[int, float]
    named: dict[int, float]

    @classmethod
    def decode(cls, row: bytes, token: int, num_top: int, named_ids: tuple[int, ...] = ()) -> "TokenScores":
        if not row:  # a token whose logits were never seen
            return cls(math.nan, math.nan, 0, math.nan, 0, {}, {})
        ints, floats = np.frombuffer(row, np.int32).tolist(), np.frombuffer(row, np.float32).tolist()
        logprob = floats[ScoreColumn.LOGPROB]
        pairs = range(ScoreColumn.TOP, ScoreColumn.TOP + 2 * num_top, 2)
        top = {ints[at]: floats[at + 1] for at in pairs if ints[at] >= 0}
        top.setdefault(token, logprob)
        return cls(
            logprob,
            floats[ScoreColumn.RAW_LOGPROB],
            ints[ScoreColumn.RANK],
            floats[ScoreColumn.ENTROPY],
            ints[ScoreColumn.KEPT_COUNT],
            top,
            dict(zip(named_ids, floats[ints[ScoreColumn.NAMED_AT] :], strict=False)),
        )


class PromptScores:
    """A prompt's scores. They stay on the device until they are first read, which waits for it."""

    def __init__(self, num_top: int) -> None:
        self._num_top = num_top
        self._pending: list[tuple[int, StepOutputs]] = []
        self._rows: dict[int, bytes] = {}

    def add(self, first_position: int, out: StepOutputs) -> None:
        self._pending.append((first_position, out))

    def decode(self, prompt: tuple[int, ...]) -> list[TokenScores]:
        for first, out in self._pending:
            assert out.scores is not None
            for at, (row, error) in enumerate(zip(out.scores.cpu().numpy(), out.errors.tolist(), strict=True), first):
                self._rows[at] = b"" if error else row.tobytes()
        self._pending.clear()
        return [TokenScores.decode(self._rows.get(at, b""), token, self._num_top) for at, token in enumerate(prompt)]


class SequenceOutput:
    """One sample or beam. Each list has one entry a token, is a copy, and is None unless asked for."""

    __slots__ = (
        "_beam",
        "_decoded",
        "_kept",
        "_params",
        "_rows",
        "_scored",
        "_slot",
        "_tokens",
        "finish_reason",
        "index",
    )

    def __init__(self, params: SamplingParams, index: int, tokens: list[int]) -> None:
        self.index = index
        self.finish_reason: FinishReason | None = None
        self._params = params
        self._scored = params.wants_scores
        self._slot = -1
        self._tokens = tokens
        self._rows = [b""] * len(tokens)
        self._kept = [b""] * len(tokens)
        self._decoded: list[TokenScores] = []
        self._beam: tuple[float, float] | None = None  # cumulative logprob and score

    def __repr__(self) -> str:
        return f"SequenceOutput(token_ids={self._tokens}, finish_reason={self.finish_reason!r})"

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens, with the end token or stop words."""
        return self._tokens.copy()

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    @property
    def logprobs(self) -> list[float] | None:
        return self._each(self._params.wants_logprobs, lambda scores: scores.logprob)

    @property
    def ranks(self) -> list[int] | None:
        """Each token's place, from 1, in the order (logit descending, id ascending). Beams have none."""
        return self._each(self._params.wants_logprobs and self._beam is None, lambda scores: scores.rank)

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        """The best `logprobs` tokens, best first, and then the drawn token if it is not among them."""
        return self._each(self._params.wants_logprobs, lambda scores: scores.top.copy())

    @property
    def named_logprobs(self) -> list[dict[int, float]] | None:
        """The logprobs of `logprob_token_ids`."""
        return self._each(bool(self._params.logprob_token_ids), lambda scores: scores.named.copy())

    @property
    def entropies(self) -> list[float] | None:
        """In nats, of the distribution that `logprobs_mode` names."""
        return self._each(self._params.return_entropy, lambda scores: scores.entropy)

    @property
    def kept_sets(self) -> list[KeptSet] | None:
        if not self._params.return_kept_ids:
            return None
        return [
            KeptSet(np.frombuffer(ids, np.int32).tolist(), scores.kept_count)
            for ids, scores in zip(self._kept, self._scores(), strict=True)
        ]

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of `logprobs`; the raw sum if only `best_of` needs one; for a beam, the sum it was ranked by."""
        if self._beam is not None:
            return self._beam[0]
        if self._params.wants_logprobs:
            return math.fsum(scores.logprob for scores in self._scores())
        return self._raw_sum() if self._params.picks_best else None

    @property
    def score(self) -> float | None:
        """A beam's cumulative logprob over its length to the power `length_penalty`."""
        return None if self._beam is None else self._beam[1]

    def _raw_sum(self) -> float:
        return math.fsum(scores.raw_logprob for scores in self._scores())

    def _detach(self) -> None:
        """Steps in flight append to the lists that they saw at launch, so new lists shut them out."""
        self._tokens, self._rows, self._kept = self._tokens.copy(), self._rows.copy(), self._kept.copy()

    def _each(self, wanted: bool, read: Callable[[TokenScores], T]) -> list[T] | None:
        return [read(scores) for scores in self._scores()] if wanted else None

    def _scores(self) -> list[TokenScores]:
        num_top, named = self._params.logprobs or 0, tuple(self._params.logprob_token_ids or ())
        for at in range(len(self._decoded), len(self._rows)):
            self._decoded.append(TokenScores.decode(self._rows[at], self._tokens[at], num_top, named))
        return self._decoded
