"""What one sample has generated. Steps append to it, and callers see it through a `SequenceOutput`."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request.scores import TokenScores, decode_for


@dataclass(slots=True, eq=False)
class Sequence:
    """slot:       where it runs, while a sampler holds its request.
    score_rows: if scores are wanted, each token's row of `StepOutputs.scores`. A token from elsewhere has an empty one.
    kept_rows:  with `return_kept_ids`, each token's int32 ids.
    beam:       for a beam that was stored, its cumulative logprob and score.

    The cost of each list that it gives follows that list's own length.
    """

    params: SamplingParams
    index: int
    tokens: list[int]
    _scores: list[TokenScores] = field(default_factory=list)  # of the tokens that have been decoded
    finish_reason: FinishReason | None = None
    beam: tuple[float, float] | None = None
    slot: int = -1
    score_rows: list[bytes] = field(init=False)
    kept_rows: list[bytes] = field(init=False)
    _packed: "array[int]" = field(init=False)
    _raw_sum: tuple[int, float] = (0, 0.0)  # how many tokens it covers, and their sum

    def __post_init__(self) -> None:
        self.score_rows, self.kept_rows, self._packed = [b""] * len(self.tokens), [b""] * len(self.tokens), array("i")

    def __len__(self) -> int:
        return len(self.tokens)

    def tokens_from(self, start: int) -> list[int]:
        return self.tokens[start:]

    def scores_from(self, start: int) -> list[TokenScores]:
        self._scores += [decode_for(self.params, row) for row in self.score_rows[len(self._scores) :]]
        return self._scores[start:]

    def kept_ids_from(self, start: int) -> list[list[int]]:
        return [np.frombuffer(row, np.int32).tolist() for row in self.kept_rows[start:]]

    def packed(self) -> "array[int]":
        """The tokens as int32, which the caller must not change. Only those since the last call are converted."""
        if len(self._packed) < len(self.tokens):
            self._packed = self._packed + array("i", self.tokens[len(self._packed) :])
        return self._packed

    def resume_from(self, tokens: np.ndarray) -> None:
        """For an empty one: takes over int32 tokens that were generated elsewhere."""
        self.adopt(tokens.tolist())
        self._packed = array("i", tokens.tobytes())

    def raw_sum(self) -> float:
        """The sum of the raw logprobs, which `best_of` ranks by."""
        count, total = self._raw_sum
        new = self.scores_from(count)
        self._raw_sum = count + len(new), sum((scores.raw_logprob for scores in new), total)
        return self._raw_sum[1]

    def adopt(self, tokens: list[int]) -> None:
        """Goes on to these tokens, the later of which were drawn without the host seeing their scores."""
        for rows in (self.score_rows, self.kept_rows):
            rows += [b""] * (len(tokens) - len(rows))
        self.tokens += tokens[len(self.tokens) :]
