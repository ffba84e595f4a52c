"""What the executor knows of a request beside its tokens: its text, whether its prompt is scored, why it failed."""

from collections.abc import Sequence
from functools import partial

from trt_sampler.layout import FinishReason
from trt_sampler.request import Request
from trt_sampler.text import Detokenizer, Vocabulary


class Transcript:
    """Internal: the executor writes it, and a `Generation` shows it."""

    def __init__(self, request: Request, vocabulary: Vocabulary, stop: str | Sequence[str]) -> None:
        self._request = request
        self._new_detokenizer = partial(Detokenizer, request, vocabulary, stop=stop)
        self.failure: str | None = None
        self.prompt_scored = request.params.prompt_logprobs is None
        self.rewind()

    @property
    def finished(self) -> bool:
        """With `max_tokens=0` the request ends as it is added, and its prompt may still be due to be scored."""
        request = self._request
        return request.finished and (self.prompt_scored or request.outputs[0].finish_reason is not FinishReason.LENGTH)

    def rewind(self) -> None:
        """Forgets the text, which is then read again. An interrupt may have left it half written."""
        self.detokenizer = self._new_detokenizer()

    def fail(self, reason: str) -> None:
        """For what the executor finds wrong itself. The first reason is kept."""
        self.failure = self.failure or reason

    def error(self) -> str | None:
        """A sample's error does not count if a stop string came before it. Beams and `best_of` have no such strings."""
        error, detokenizer = self._request.error, self.detokenizer
        failed = error and (
            detokenizer.ranked or any(c.finish_reason is FinishReason.ERROR for c in detokenizer.completions())
        )
        return self.failure or (error if failed else None)
