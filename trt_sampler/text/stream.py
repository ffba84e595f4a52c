"""One sequence's text as it grows, cut at the first stop string."""

import codecs
from collections.abc import Sequence

from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.text.strings import Search


class TextStream:
    """`text` only ever grows. It holds back the start of a stop string, and a character that lacks bytes.

    An end id adds nothing to it, even one that the tokenizer does not mark as special.
    """

    def __init__(self, pieces: Sequence[bytes], stops: Sequence[Search]) -> None:
        self.text = ""
        self.num_tokens = 0  # up to the one that completed a stop string
        self.stopped = False
        self._pieces = pieces
        self._watches = list(map(_Watch, stops))
        self._held = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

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
            self._release(keep=0)

    def _add(self, token: int) -> None:
        checks.in_vocabulary("the output", token, len(self._pieces))
        piece = self._pieces[token]
        self._held += piece
        matched = [watch for watch in self._watches if watch.add(token, in_text=bool(piece))]
        self.stopped = bool(matched)
        self._release(keep=max((watch.bytes_of_text for watch in matched or self._watches), default=0))

    def _release(self, keep: int) -> None:
        size = max(len(self._held) - keep, 0)
        self.text += self._decoder.decode(self._held[:size])
        self._held = self._held[size:]


class _Watch:
    """Follows one search: it keeps the output from where a stop string begins, or may begin."""

    def __init__(self, search: Search) -> None:
        self._spelling, self._stops = search
        self._kept = b""
        self._in_text = b""  # for each kept byte, 0 if it belongs to a special token's name, and else 1

    @property
    def bytes_of_text(self) -> int:
        return self._in_text.count(1)

    def add(self, token: int, *, in_text: bool) -> bool:
        """Returns whether the token completes a stop string."""
        piece = self._spelling.pieces[token]
        kept, flags = self._kept + piece, self._in_text + bytes([in_text]) * len(piece)
        found = self._stops.find(kept)
        start = len(kept) - len(next(self._stops.begun(kept), b"")) if found is None else found
        self._kept, self._in_text = kept[start:], flags[start:]
        return found is not None
