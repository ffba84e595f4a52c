"""One sequence's text as it grows, cut at the first stop string."""

import codecs
from collections.abc import Mapping, Sequence

from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.text.strings import Search


class TextStream:
    """`text` only ever grows. It holds back the start of a stop string, and a character that lacks bytes.

    An end id adds nothing to it, even one that the tokenizer does not mark as special.

    tags: the names of those special tokens that the text shows, by id.
    """

    def __init__(
        self, pieces: Sequence[bytes], stops: Sequence[Search], tags: Mapping[int, bytes] | None = None
    ) -> None:
        self.parts: list[str] = []  # of the text, since adding to one string would copy all of it
        self.num_tokens = 0  # up to the one that completed a stop string
        self.stopped = False
        self._pieces, self._tags = pieces, tags or {}
        self._watches = list(map(_Watch, stops))
        self._held, self._num_bytes = b"", 0  # the count includes what is held
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._joined, self._num_joined = "", 0

    @property
    def text(self) -> str:
        self._joined += "".join(self.parts[self._num_joined :])
        self._num_joined = len(self.parts)
        return self._joined

    def advance(self, new_ids: Sequence[int], finish_reason: FinishReason | None) -> None:
        """Takes the tokens after the first `num_tokens`, one by one, so that drafts cannot change the result."""
        num_spelled = len(new_ids) - (finish_reason is FinishReason.END_ID)
        for at, token in enumerate(new_ids):
            if self.stopped:
                break
            if at < num_spelled:
                self._add(token)
            self.num_tokens += 1
        if finish_reason and not self.stopped:
            self._release(self._num_bytes)

    def _add(self, token: int) -> None:
        checks.in_vocabulary("the output", token, len(self._pieces))
        piece = self._tags.get(token) or self._pieces[token]
        matched = [watch for watch in self._watches if watch.add(token, self._num_bytes, in_text=bool(piece))]
        self._held += piece
        self._num_bytes += len(piece)
        self.stopped = bool(matched)
        starts = [watch.places[0] for watch in matched or self._watches if watch.places]
        self._release(min(starts, default=self._num_bytes))

    def _release(self, end: int) -> None:
        """Decodes what is held, up to that byte of the text."""
        size = len(self._held) - (self._num_bytes - end)
        if part := self._decoder.decode(self._held[:size]):
            self.parts.append(part)
        self._held = self._held[size:]


class _Watch:
    """Follows one search: it keeps the output from where a stop string begins, or may begin.

    places: for each byte that it keeps, where that lies in the text, or would lie if its token were shown.
    """

    def __init__(self, search: Search) -> None:
        self._spelling, self._stops = search
        self._kept = b""
        self.places: list[int] = []

    def add(self, token: int, place: int, *, in_text: bool) -> bool:
        """Returns whether the token, which comes at this byte of the text, completes a stop string."""
        piece = self._spelling.pieces[token]
        kept = self._kept + piece
        self.places += range(place, place + len(piece)) if in_text else [place] * len(piece)
        found = self._stops.find(kept)
        start = len(kept) - len(next(self._stops.begun(kept), b"")) if found is None else found
        self._kept, self.places = kept[start:], self.places[start:]
        return found is not None
