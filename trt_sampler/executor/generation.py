"""A request as the executor's caller holds it: with its text, stop strings and constraints."""

from collections.abc import Sequence

from trt_sampler.executor.transcript import Transcript
from trt_sampler.request import Request
from trt_sampler.text import Completion, Constraint, Vocabulary, string_bans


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
        self.request = request
        self.prompt_length = len(request.prompt_ids)
        self.constraints = [*constraints, *string_bans(vocabulary, stop, bad, request.params.min_tokens).values()]

    @property
    def finished(self) -> bool:
        return self.transcript.finished

    @property
    def error(self) -> str | None:
        """Why the request was refused, or why a sequence failed before any stop string."""
        return self.transcript.error()

    @property
    def text(self) -> str:
        """The first completion's text. It only grows: with beams or `best_of` it is empty until the end."""
        return next(iter(self.transcript.detokenizer.texts()), "")

    @property
    def completions(self) -> list[Completion]:
        return self.transcript.detokenizer.completions()
