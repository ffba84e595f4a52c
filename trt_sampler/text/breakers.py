"""DRY's breaker strings, as the ids that `SamplingParams.dry_breaker_ids` takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from trt_sampler.args import largest
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_MARKER
from trt_sampler.params import SamplingParams
from trt_sampler.text.spelling import Spelling
from trt_sampler.text.strings import encoded_strings, spellings_for
from trt_sampler.text.vocabulary import Vocabulary

Word = tuple[int, ...]

_MAX_WORDS = largest("max_bad_words")


def breaker_ids(vocabulary: Vocabulary, strings: str | Sequence[str]) -> tuple[int | Word, ...]:
    """Every token whose text holds one of the strings, and the token sequences that spell one across tokens.

    As in llama.cpp, such a sequence is any token that ends with the string's beginning, and then the tokenizer's
    tokens for the rest. A string matches a special token only if it holds the token's whole name.

    Raises ValueError, before it has made them, for sequences that are too long or too many for any sampler.
    """
    return _breaker_ids(vocabulary, encoded_strings("dry_breaker", strings))


def with_breakers(params: SamplingParams, vocabulary: Vocabulary, strings: str | Sequence[str]) -> SamplingParams:
    """The settings, with these strings' ids beside the breakers that they have."""
    ids = breaker_ids(vocabulary, strings)
    return replace(params, dry_breaker_ids=(*(params.dry_breaker_ids or ()), *ids)) if ids else params


@lru_cache(maxsize=32)  # the lines of a file mostly share their strings
def _breaker_ids(vocabulary: Vocabulary, strings: tuple[bytes, ...]) -> tuple[int | Word, ...]:
    searches = [(spelling, string) for string in set(strings) for spelling in spellings_for(vocabulary, string)]
    singles = {id_ for spelling, string in searches for id_ in spelling.containing(string)}
    words: set[Word] = set()
    for spelling, string in searches:
        for firsts, rest in _splits(vocabulary, spelling, string):
            if rest[-1] in singles:  # that token breaks a repeat by itself
                continue
            checks.at_most_tokens(f"the dry_breaker {checks.shown(string.decode())}", [firsts[0], *rest], MAX_MARKER)
            words.update((first, *rest) for first in firsts)
            if len(words) > _MAX_WORDS:
                raise ValueError(
                    f"the strings of dry_breaker can be spelled by more than {_MAX_WORDS} token sequences: "
                    "give fewer that begin with a letter"
                )
    return *sorted(singles), *sorted(words)


def _splits(vocabulary: Vocabulary, spelling: Spelling, string: bytes) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens that end with a beginning of the string, each time with the tokens for its rest."""
    for size in range(1, len(string)):
        firsts = [id_ for id_ in spelling.ending_with(string[:size]) if string not in spelling.pieces[id_]]
        if firsts and (rest := _tokens_of(vocabulary, spelling, string[size:])):
            yield firsts, rest


def _tokens_of(vocabulary: Vocabulary, spelling: Spelling, text: bytes) -> list[int]:
    """Tokens that spell exactly this text, or none."""
    ids = vocabulary.tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False, verbose=False)
    if max(ids, default=0) < len(spelling.pieces) and b"".join(spelling.pieces[id_] for id_ in ids) == text:
        return ids
    # The tokenizer has put a space before the text, or the text begins within a character.
    ids = []
    while text:
        if (id_ := spelling.longest_beginning(text)) is None:
            return []
        ids.append(id_)
        text = text[len(spelling.pieces[id_]) :]
    return ids
