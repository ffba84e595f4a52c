"""What callers see of a request's sequences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request import stored, stored_v1
from trt_sampler.request.beam_log import Generated
from trt_sampler.request.scores import TokenScores

T = TypeVar("T")


@dataclass(frozen=True)
class KeptSet:
    """The tokens that one draw chose among: the best `Args.max_kept_ids` of them, and their true count."""

    ids: list[int]
    count: int

    @property
    def overflow(self) -> bool:
        return self.count > len(self.ids)


class SequenceOutput:
    """One sample or beam, read-only. Each list has one entry a token, is a copy, and is None unless asked for.

    That of a sample follows it as it grows. That of a beam stays as it was when `request.outputs` was read.
    """

    __slots__ = ("_source", "_start")

    def __init__(self, source: Generated, start: int = 0) -> None:
        self._source, self._start = source, start

    def __repr__(self) -> str:
        return f"SequenceOutput(token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"params": self._source.params, **stored.from_sequence(self._source, self._start)}

    def __setstate__(self, state: Any) -> None:
        state = state if isinstance(state, dict) else stored_v1.sequence(state[1])
        self._source, self._start = stored.to_sequence(state["params"], state), 0

    def since(self, start: int) -> "SequenceOutput":
        """The same attributes, from token `start` on. Reading them costs no more than those tokens do.

        `num_tokens` and a sample's `cumulative_logprob` count only those tokens too.
        """
        return SequenceOutput(self._source, self._start + checks.integer("start", start))

    @property
    def index(self) -> int:
        return self._source.index

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._source.finish_reason

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens, with the end token or stop words."""
        return self._source.tokens_from(self._start)

    @property
    def num_tokens(self) -> int:
        return max(len(self._source) - self._start, 0)

    @property
    def logprobs(self) -> list[float] | None:
        return self._each(self._params.wants_logprobs, lambda scores: scores.logprob)

    @property
    def ranks(self) -> list[int] | None:
        """Each token's place, from 1, in the order (logit descending, id ascending). Beams have none."""
        return self._each(self._params.wants_logprobs and self._source.beam is None, lambda scores: scores.rank)

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        """The best `logprobs` tokens, best first, and then the drawn token if it is not among them."""
        return list(map(TokenScores.top_with, self._scores(), self.token_ids)) if self._params.wants_logprobs else None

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
        pairs = zip(self._source.kept_ids_from(self._start), self._scores(), strict=True)
        return [KeptSet(ids, scores.kept_count) for ids, scores in pairs]

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of `logprobs`; the raw sum if only `best_of` needs one; for a beam, the sum it was ranked by."""
        if self._source.beam is not None:
            return self._source.beam[0]
        if self._params.wants_logprobs:
            return math.fsum(scores.logprob for scores in self._scores())
        return math.fsum(scores.raw_logprob for scores in self._scores()) if self._params.picks_best else None

    @property
    def score(self) -> float | None:
        """A beam's cumulative logprob over its length to the power `length_penalty`."""
        return None if self._source.beam is None else self._source.beam[1]

    @property
    def _params(self) -> SamplingParams:
        return self._source.params

    def _scores(self) -> list[TokenScores]:
        return self._source.scores_from(self._start)

    def _each(self, wanted: bool, read: Callable[[TokenScores], T]) -> list[T] | None:
        return [read(scores) for scores in self._scores()] if wanted else None
