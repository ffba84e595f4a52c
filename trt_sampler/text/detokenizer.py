"""A request's text as it grows: whole for each sequence, or as the deltas that a server streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.request import KeptSet, Request, SequenceOutput
from trt_sampler.text.stream import TextStream
from trt_sampler.text.strings import searches_for
from trt_sampler.text.thinking import shown_tags
from trt_sampler.text.vocabulary import Vocabulary

_BY_TOKEN = ("token_ids", "logprobs", "top_logprobs", "named_logprobs", "entropies", "kept_sets")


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
    kept_sets: list[KeptSet] | None


@dataclass(frozen=True)
class Delta(Completion):
    """What `request.outputs[index]` has gained. Only a sequence's last delta has a `finish_reason`.

    Tokens are never held back, so `text` may lag behind `token_ids`, and may be empty.
    """

    index: int


class Detokenizer:
    """Follows one request. It reads only the new tokens, never waits for the device, and changes no request.

    stop: strings that end a sample, and are left out of its text. Beams and `best_of` cannot have any.

    `ranked` says that the order of the outputs is open until the request ends, as with beams and `best_of`.
    After an exception inside one of its calls, make a new one: it reads the request from its beginning.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary, *, stop: str | Sequence[str] | None = None) -> None:
        params = checks.instance("request", request, Request).params
        checks.instance("vocabulary", vocabulary, Vocabulary)
        stops = searches_for(vocabulary, "stop", () if stop is None else stop)
        self.ranked = params.use_beam_search or params.picks_best
        if stops and self.ranked:
            raise ValueError(
                "stop strings cannot be used with beams or best_of, which the sampler ranks by tokens: "
                "use stop_token_ids"
            )
        self._request = request
        self._new_stream = partial(TextStream, vocabulary.pieces, stops, shown_tags(vocabulary, params))
        self._streams: list[TextStream] = []
        self._sent: dict[int, tuple[int, int] | None] = {}  # tokens and parts of text, or None after the last delta

    def update(self) -> list[int]:
        """Reads the new tokens. Returns the samples that have met a stop string and still run, for `sampler.stop`."""
        return [output.index for output, stream in self._settled() if stream.stopped and not output.finish_reason]

    def texts(self) -> list[str]:
        """Each sequence's text. It only grows, so a `ranked` request has none until it ends."""
        return [stream.text for _, stream in self._settled()]

    def deltas(self) -> list[Delta]:
        """One for each sequence that has grown or ended since the last call. A `ranked` request's come at its end."""
        deltas = []
        for index, (output, stream) in enumerate(self._settled()):
            sent = self._sent.get(index, (0, 0))
            if sent is not None and (stream.num_tokens > sent[0] or output.finish_reason):
                delta = Delta(**vars(_completion(output, stream, *sent)), index=index)
                self._sent[index] = None if delta.finish_reason else (stream.num_tokens, len(stream.parts))
                deltas.append(delta)
        return deltas

    def completions(self) -> list[Completion]:
        """All of each sequence, as a copy. A `ranked` request that still runs gives its best so far."""
        return [_completion(output, stream) for output, stream in self._settled() or self._read([])]

    def _settled(self) -> list[tuple[SequenceOutput, TextStream]]:
        return [] if self.ranked and not self._request.finished else self._read(self._streams)

    def _read(self, streams: list[TextStream]) -> list[tuple[SequenceOutput, TextStream]]:
        outputs = self._request.outputs
        streams += [self._new_stream() for _ in outputs[len(streams) :]]
        pairs = list(zip(outputs, streams, strict=True))
        for output, stream in pairs:
            if not stream.stopped:
                stream.advance(output.since(stream.num_tokens).token_ids, output.finish_reason)
        return pairs


def _completion(whole: SequenceOutput, stream: TextStream, first_token: int = 0, first_part: int = 0) -> Completion:
    """Drafts, or steps that came before the stop, may have left tokens behind a stop string."""
    output, count = whole.since(first_token), stream.num_tokens - first_token
    lists = {name: getattr(output, name) for name in _BY_TOKEN}
    cumulative = output.cumulative_logprob
    if cumulative is not None:
        cumulative -= sum((lists["logprobs"] or [])[count:])
    return Completion(
        text="".join(stream.parts[first_part:]),
        finish_reason=FinishReason.STOP_WORDS if stream.stopped else output.finish_reason,
        score=output.score,
        cumulative_logprob=cumulative,
        **{name: values and values[:count] for name, values in lists.items()},
    )
