"""A request as the executor's caller holds it: with its text, stop strings and constraints."""

from collections.abc import Sequence
from functools import partial

from trt_sampler.layout import FinishReason
from trt_sampler.request import Request
from trt_sampler.text import Completion, Constraint, Detokenizer, Vocabulary, string_bans
from trt_sampler.text.structured import Grammar, StructuredAnswer


class Generation:
    """What `Executor.submit` returns. `request` has the seed and the prompt's logprobs.

    These are for the executor, and are no part of the API:
    reader:        the `Detokenizer` that follows the request.
    prompt_scored: false while the prompt's logprobs are still due.
    failure:       what the executor has found wrong itself.
    """

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        stop: str | Sequence[str],
        bad: str | Sequence[str],
        constraints: Sequence[Constraint],
    ) -> None:
        self.request, self.vocabulary = request, vocabulary
        self.prompt_length = len(request.prompt_ids)
        self.prompt_scored = request.params.prompt_logprobs is None
        self.failure: str | None = None
        self._new_reader = partial(Detokenizer, request, vocabulary, stop=stop)
        self.rewind()
        rules = [StructuredAnswer(c, request, vocabulary) if isinstance(c, Grammar) else c for c in constraints]
        self.structured = [rule for rule in rules if isinstance(rule, StructuredAnswer)]
        self.constraints = [*rules, *string_bans(vocabulary, stop, bad, request.params.min_tokens).values()]

    @property
    def finished(self) -> bool:
        """With `max_tokens=0` the request ends as it is added, and its prompt may still be due to be scored."""
        request = self.request
        return request.finished and (self.prompt_scored or request.outputs[0].finish_reason is not FinishReason.LENGTH)

    @property
    def error(self) -> str | None:
        """Why the request was refused, a sequence failed before any stop string, or an answer breaks its schema."""
        error = self.request.error
        if error and not (self.reader.ranked or any(c.finish_reason is FinishReason.ERROR for c in self.completions)):
            error = None  # a stop string came first. Beams and `best_of` have no such strings.
        faults = (rule.fault(each) for rule in self.structured if self.finished for each in self.completions)
        return self.failure or error or next(filter(None, faults), None)

    @property
    def text(self) -> str:
        """The first completion's text. It only grows: with beams or `best_of` it is empty until the end."""
        return next(iter(self.reader.texts()), "")

    @property
    def completions(self) -> list[Completion]:
        return self.reader.completions()

    def fail(self, reason: str) -> None:
        """The first reason is kept."""
        self.failure = self.failure or reason

    def rewind(self) -> None:
        """Forgets the text, which is then read again. An interrupt may have left it half written."""
        self.reader = self._new_reader()
