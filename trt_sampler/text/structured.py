"""An answer that follows a grammar, after a thought that need not."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, runtime_checkable

import numpy as np

from trt_sampler.features.thinking import exit_ids
from trt_sampler.layout import FinishReason
from trt_sampler.request import Request
from trt_sampler.text.constraints import Constraint
from trt_sampler.text.detokenizer import Completion
from trt_sampler.text.thinking import shown_tags
from trt_sampler.text.vocabulary import Vocabulary

_CUT_BY = {
    FinishReason.LENGTH: "max_tokens",
    FinishReason.REPETITION: "repetition detection",
    FinishReason.STOP_WORDS: "a stop",
}


@runtime_checkable
class Grammar(Constraint, Protocol):
    def follow(self, output_ids: Sequence[int]) -> bool:
        """Whether the grammar can go on after these tokens."""

    def fault(self, text: str) -> str | None:
        """What is wrong with a finished text, if anything."""


class StructuredAnswer:
    """A grammar as the constraint of one request, and the judge of its finished text.

    With a thinking budget, the output may begin with a thought, which the prompt or the model opens. The grammar holds
    from its end. No other thought can open, since the budget would force its end into the answer.

    Raises ValueError if the request's forced tokens break the grammar.
    """

    def __init__(self, grammar: Grammar, request: Request, vocabulary: Vocabulary) -> None:
        params, prompt = request.params, request.prompt_ids
        self._grammar, self._pieces, self._tags = grammar, vocabulary.pieces, shown_tags(vocabulary, params)
        self._start = list(params.thinking_start_ids or ())
        self._exits = [id_ for id_ in exit_ids(params) if id_ < len(self._pieces)]
        self._ends = [list(params.thinking_end_ids or ()), *([id_] for id_ in self._exits)]
        self._prompt_end: list[int] = []
        self._prompt_opens = False
        if self._start:
            self._prompt_end = prompt[-len(self._start) :]
            since_start = _after_first(prompt[::-1], [self._start[::-1]])
            self._prompt_opens = since_start is not None and _after_first(prompt[-since_start:], self._ends) is None

        forced = list(params.forced_token_ids or ())
        forced = forced[: min((forced.index(id_) for id_ in params.end_ids if id_ in forced), default=None)]
        if not self.follow(forced):
            raise ValueError("forced_token_ids are not the beginning of any JSON that the schema allows")

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        output, start = list(output_ids), self._start
        if (begin := self._answer_begin(output)) is None:
            for id_ in self._exits:  # they would leave no answer
                _ban(row, id_)
        elif self._is_opening(output):
            opening = row.copy()
            _ban(opening, start[len(output)])
            opening ^= row  # just that token, if the rules before this one allow it
            if not self._grammar.follow(output):
                row[:] = 0
            self._grammar.restrict(output, row)
            row |= opening
        else:
            self._grammar.restrict(output[begin:], row)
            if start and (self._prompt_end + output[-len(start) :] + start[-1:])[-len(start) :] == start:
                _ban(row, start[-1])

    def follow(self, output_ids: Sequence[int]) -> bool:
        """Whether the output can go on after these tokens."""
        output = list(output_ids)
        begin = self._answer_begin(output)
        return begin is None or self._is_opening(output) or self._grammar.follow(output[begin:])

    def split(self, completion: Completion) -> tuple[str, str]:
        """The thought with its tags, and the answer."""
        thought_ids = completion.token_ids[: self._answer_begin(completion.token_ids)]
        size = len(b"".join(self._tags.get(id_) or self._pieces[id_] for id_ in thought_ids).decode(errors="replace"))
        return completion.text[:size], completion.text[size:]

    def fault(self, completion: Completion) -> str | None:
        """Why a finished answer is not what was asked for. One that failed or was cancelled is not judged."""
        reason = completion.finish_reason
        is_judged = reason is FinishReason.END_ID or reason in _CUT_BY
        if not (is_judged and (fault := self._grammar.fault(self.split(completion)[1]))):
            return None
        if reason in _CUT_BY:
            return f"the JSON is incomplete: {_CUT_BY[reason]} ended it after {len(completion.token_ids)} tokens"
        return f"the answer does not follow the schema: {fault}"

    def _is_opening(self, output: list[int]) -> bool:
        """Whether the output may yet become the start of a thought."""
        return not self._prompt_opens and len(output) < len(self._start) and output == self._start[: len(output)]

    def _answer_begin(self, output: list[int]) -> int | None:
        """Where in the output the answer begins. None while the thought goes on."""
        thinks = self._prompt_opens or (self._start and output[: len(self._start)] == self._start)
        return _after_first(output, self._ends) if thinks else 0


def _after_first(ids: list[int], words: Sequence[list[int]]) -> int | None:
    """The position behind the first of these words to be complete."""
    ends = []
    for word in words:
        with suppress(ValueError):  # `index` does the searching, which is far quicker than a loop over the tokens
            end = ids.index(word[-1], len(word) - 1) + 1
            while ids[end - len(word) : end] != word:
                end = ids.index(word[-1], end) + 1
            ends.append(end)
    return min(ends, default=None)


def _ban(row: np.ndarray, token: int) -> None:
    row.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
