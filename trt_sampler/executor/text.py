"""One sequence's text as it grows, cut at the first stop string."""

import codecs
from collections.abc import Iterator, Sequence


class TextStream:
    """`text` only ever grows. It holds back the start of a stop string, and a character that lacks bytes.

    An end id adds nothing to it, even one that the tokenizer does not mark as special.
    """

    def __init__(self, pieces: Sequence[bytes], stops: Sequence[bytes], end_ids: Sequence[int]) -> None:
        self.text = ""
        self.num_tokens = 0  # up to the one that completed a stop string
        self.stopped = False
        self._pieces, self._stops, self._end_ids = pieces, stops, end_ids
        self._held = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token_ids: Sequence[int], *, last: bool) -> None:
        """Takes the whole output so far. Goes token by token, so that drafts cannot change the result."""
        while not self.stopped and self.num_tokens < len(token_ids):
            token = token_ids[self.num_tokens]
            self._held += b"" if token in self._end_ids else self._pieces[token]
            self.num_tokens += 1
            found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
            if found:
                self.stopped = True
                self._release(min(found))
            else:
                begun = (size for stop in self._stops for size in overlaps(self._held, stop))
                self._release(len(self._held) - max(begun, default=0))
        if last and not self.stopped:
            self._release(len(self._held))

    def _release(self, size: int) -> None:
        self.text += self._decoder.decode(self._held[:size])
        self._held = self._held[size:]


def overlaps(text: bytes, word: bytes) -> Iterator[int]:
    """The sizes of the proper, non-empty beginnings of `word` that `text` ends with."""
    return (size for size in range(1, min(len(word), len(text) + 1)) if text.endswith(word[:size]))
