"""What the executor has read of a request: the text of each sequence, and why it failed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from trt_sampler.executor.strings import searches_for
from trt_sampler.executor.text import TextStream
from trt_sampler.executor.vocabulary import Vocabulary
from trt_sampler.layout import FinishReason
from trt_sampler.request import Request
from trt_sampler.request.outputs import SequenceOutput

T = TypeVar("T")


@dataclass(frozen=True)
class Completion:
    """One sample or beam. `text` ends before a stop string; the lists end with the token that completed it.

    The other fields are those of `SequenceOutput`.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    score: float | None
    cumulative_logprob: float | None
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    named_logprobs: list[dict[int, float]] | None
    entropies: list[float] | None


class Transcript:
    """Internal: the executor writes it, and a `Generation` shows it."""

    def __init__(self, request: Request, vocabulary: Vocabulary, stop: str | Sequence[str]) -> None:
        params, stops = request.params, searches_for(vocabulary, "stop", stop)
        self.ranked = params.use_beam_search or params.picks_best
        if stops and self.ranked:
            raise ValueError(
                "stop strings cannot be used with beams or best_of, which the sampler ranks by tokens: "
                "use stop_token_ids"
            )
        self._failure: str | None = None
        self._request = request
        self._new_stream = partial(TextStream, vocabulary.pieces, stops, params.end_ids)
        self.prompt_scored = params.prompt_logprobs is None
        self.rewind()

    @property
    def finished(self) -> bool:
        """With `max_tokens=0` the request ends as it is added, and its prompt may still be due to be scored."""
        request = self._request
        return request.finished and (self.prompt_scored or request.outputs[0].finish_reason is not FinishReason.LENGTH)

    def rewind(self) -> None:
        """Forgets the text, which the next `update` reads again. An interrupt may have left it half written."""
        self._streams = [] if self.ranked else [self._new_stream() for _ in range(self._request.params.n)]

    def update(self) -> bool:
        """Reads the latest step. Returns whether the request has failed, or every sample has ended or stopped."""
        outputs = [] if self.ranked else self._request.outputs
        _advance(self._streams, outputs)
        ended = [s.stopped or output.finish_reason for s, output in zip(self._streams, outputs, strict=True)]
        return self._failure is not None or (self._request.finished if self.ranked else all(ended))

    def fail(self, reason: str) -> None:
        """For what the executor finds wrong itself. The first reason is kept."""
        self._failure = self._failure or reason

    def error(self) -> str | None:
        failed = self._request.error and any(c.finish_reason is FinishReason.ERROR for c in self.completions())
        return self._failure or (self._request.error if failed else None)

    def text(self) -> str:
        if self.ranked:
            return self.completions()[0].text if self._request.finished else ""
        return self._streams[0].text

    def completions(self) -> list[Completion]:
        outputs = self._request.outputs
        streams = self._streams or [self._new_stream() for _ in outputs]
        _advance(streams, outputs)
        return [_completion(output, stream) for output, stream in zip(outputs, streams, strict=True)]


def _advance(streams: list[TextStream], outputs: list[SequenceOutput]) -> None:
    for stream, output in zip(streams, outputs, strict=True):
        if not stream.stopped:
            stream.advance(output.since(stream.num_tokens).token_ids, last=output.finish_reason is not None)


def _completion(output: SequenceOutput, stream: TextStream) -> Completion:
    def cut(values: list[T] | None) -> list[T] | None:
        return None if values is None else values[: stream.num_tokens]

    cumulative = output.cumulative_logprob
    if cumulative is not None:
        cumulative -= sum((output.logprobs or [])[stream.num_tokens :])
    return Completion(
        text=stream.text,
        token_ids=output.token_ids[: stream.num_tokens],
        finish_reason=FinishReason.STOP_WORDS if stream.stopped else output.finish_reason,
        score=output.score,
        cumulative_logprob=cumulative,
        logprobs=cut(output.logprobs),
        top_logprobs=cut(output.top_logprobs),
        named_logprobs=cut(output.named_logprobs),
        entropies=cut(output.entropies),
    )
