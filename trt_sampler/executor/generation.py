"""A request as the executor's caller holds it: with its text, stop strings and constraints."""

from collections.abc import Sequence

from trt_sampler.executor.transcript import Transcript
from trt_sampler.request import Request
from trt_sampler.text import Completion, Constraint, Vocabulary, string_bans
from trt_sampler.text.structured import Grammar, StructuredAnswer


class Generation:
    """What `Executor.submit` returns. `request` has the seed and the prompt's logprobs.

    `transcript` is for the executor alone.
    """

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        stop: str | Sequence[str],
        bad: str | Sequence[str],
        constraints: Sequence[Constraint],
    ) -> None:
        self.transcript = Transcript(request, vocabulary, stop)
        self.ranked = self.transcript.detokenizer.ranked
        self.request, self.vocabulary = request, vocabulary
        self.prompt_length = len(request.prompt_ids)
        rules = [StructuredAnswer(c, request, vocabulary) if isinstance(c, Grammar) else c for c in constraints]
        self.structured = [rule for rule in rules if isinstance(rule, StructuredAnswer)]
        self.constraints = [*rules, *string_bans(vocabulary, stop, bad, request.params.min_tokens).values()]

    @property
    def finished(self) -> bool:
        return self.transcript.finished

    @property
    def error(self) -> str | None:
        """Why the request was refused, a sequence failed before any stop string, or an answer breaks its schema."""
        faults = (rule.fault(each) for rule in self.structured if self.finished for each in self.completions)
        return self.transcript.error() or next(filter(None, faults), None)

    @property
    def text(self) -> str:
        """The first completion's text. It only grows: with beams or `best_of` it is empty until the end."""
        return next(iter(self.transcript.detokenizer.texts()), "")

    @property
    def completions(self) -> list[Completion]:
        return self.transcript.detokenizer.completions()
