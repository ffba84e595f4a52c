"""Stop strings and bad strings, searched for at a cost that hardly depends on how many there are."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from trt_sampler.common import checks
from trt_sampler.text.spelling import Spelling, span_starting_with
from trt_sampler.text.vocabulary import Vocabulary

MAX_STRING_BYTES = 1024  # each token is compared with every beginning of a string that the text ends with


class StringSet:
    """Keeps the strings sorted, and drops each that begins with another, since the shorter one matches first.

    Then only a text's left neighbour in that order can be its beginning, and its right one begins with it if any does.
    """

    def __init__(self, strings: Iterable[bytes]) -> None:
        self.strings: list[bytes] = []
        for string in sorted(strings):
            if not (self.strings and string.startswith(self.strings[-1])):
                self.strings.append(string)
        self.longest = max(map(len, self.strings), default=0)

    def find(self, text: bytes) -> int | None:
        """Where the earliest of the strings begins in `text`."""
        for at in range(len(text)):
            rest = text[at : at + self.longest]
            place = bisect_right(self.strings, rest)
            if place and rest.startswith(self.strings[place - 1]):
                return at
        return None

    def begun(self, text: bytes) -> Iterator[bytes]:
        """The ends of `text` that are the beginning of a string and not all of it, longest first."""
        for at in range(max(len(text) - self.longest, 0), len(text)):
            place = bisect_right(self.strings, end := text[at:])
            if place < len(self.strings) and self.strings[place].startswith(end):
                yield end

    def rests(self, begun: bytes) -> list[bytes]:
        """What would complete a string after `begun`."""
        return [string[len(begun) :] for string in self.strings[span_starting_with(self.strings, begun)]]


Search = tuple[Spelling, StringSet]


def searches_for(vocabulary: Vocabulary, name: str, strings: str | Sequence[str]) -> tuple[Search, ...]:
    """Checks the stop or bad strings, and says in which spellings of the output to look for which of them."""
    encoded = encoded_strings(name, strings)
    return _searches(vocabulary, encoded) if encoded else ()


def encoded_strings(name: str, strings: str | Sequence[str]) -> tuple[bytes, ...]:
    """Checks one string or several, and gives their UTF-8."""
    listed = [strings] if isinstance(strings, str) else checks.items(name, strings)
    encoded = tuple(checks.utf8(f"{name}[{index}]", string) for index, string in enumerate(listed))
    for string, size in zip(listed, map(len, encoded), strict=True):
        if size > MAX_STRING_BYTES:
            raise ValueError(f"a string of {name} may have at most {MAX_STRING_BYTES} bytes, got {size}")
        if not string or "\ufffd" in string:
            raise ValueError(f"{name} cannot hold an empty string or U+FFFD, got {checks.shown(string)}")
    return encoded


def spellings_for(vocabulary: Vocabulary, string: bytes) -> tuple[Spelling, ...]:
    """Every string is looked for in the text. One that holds a special token's whole name is also looked for where
    such tokens are spelled out, so that "<|end|>" matches its token and "end" does not."""
    text, spelled_out, names = _spellings(vocabulary)
    return (text,) if names.find(string) is None else (text, spelled_out)


@lru_cache(maxsize=32)  # the lines of a file mostly share their strings
def _searches(vocabulary: Vocabulary, strings: tuple[bytes, ...]) -> tuple[Search, ...]:
    wanted: dict[Spelling, list[bytes]] = {}
    for string in strings:
        for spelling in spellings_for(vocabulary, string):
            wanted.setdefault(spelling, []).append(string)
    return tuple((spelling, StringSet(each)) for spelling, each in wanted.items())


@lru_cache(maxsize=4)
def _spellings(vocabulary: Vocabulary) -> tuple[Spelling, Spelling, StringSet]:
    names = vocabulary.special_tokens
    spelled_out = [names.get(id_, piece) for id_, piece in enumerate(vocabulary.pieces)]
    return Spelling(vocabulary.pieces), Spelling(spelled_out), StringSet(names.values())
