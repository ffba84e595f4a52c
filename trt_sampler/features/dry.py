"""DRY: penalises the token that would extend a repeat, the more the longer that repeat is."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import accumulate

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.common.constants import MAX_MARKER, MAX_REPEAT
from trt_sampler.features.feature import FLOAT, INT, LIST, Feature, Need, Setting, Stage, fp32, word_tokens
from trt_sampler.features.fields import Params, as_ids
from trt_sampler.features.record import Record

_LOG_FLOAT32_MAX = 88.72
_PART = partial(Setting, qualifies=("dry_multiplier",))


class Dry(Feature):
    stage = Stage.PENALTY
    settings = (
        Setting(
            "dry_multiplier",
            partial(checks.real, low=0),
            "float",
            "DRY (don't repeat yourself): subtract X from the logit of a token that would extend a repeat",
        ),
        _PART(
            "dry_base",
            partial(checks.real, low=1),
            "float",
            "multiply DRY's penalty by X for each further token of the repeat (default: 1.75)",
        ),
        _PART(
            "dry_allowed_length",
            partial(checks.integer, low=1),
            "int",
            "the length of a repeat from which DRY penalises its next token (default: 2)",
        ),
        _PART("dry_penalty_last_n", checks.integer, "int", "make DRY see only the last N tokens"),
        _PART("dry_breaker_ids", checks.words, "json", "ids or id sequences at which DRY ends a repeat"),
    )
    parameters = (
        ("breaker_bitmask", LIST),  # the breakers of one token, or 0
        ("breaker_tokens", LIST),  # the others, sorted. Breaker i lies backwards from offset i up to offset i + 1.
        ("breaker_offsets", LIST),
        ("num_breakers", INT),
        ("dry_multiplier", FLOAT),
        ("dry_base", FLOAT),
        ("dry_allowed", INT),
        ("dry_longest", INT),  # a longer repeat costs no more
        ("dry_window", INT),
    )
    in_engines = True

    def check(self, params: Params) -> None:
        checks.at_most_tokens("a word of dry_breaker_ids", max(_long_breakers(params), key=len, default=()), MAX_MARKER)

    def needs(self, params: Params) -> Iterable[Need]:
        if not (params.dry_multiplier and params.dry_breaker_ids):
            return ()
        words = _long_breakers(params)
        return ("max_bad_words", "dry_breaker_ids", len(words)), word_tokens("dry_breaker_ids", words)

    def room(self, args: Args) -> int:
        return bitmask_width(args.vocab_size) + 1  # the bad words and the stops make room for the long breakers

    def encode(self, params: Params, record: Record) -> bool:
        if not params.dry_multiplier or params.dry_penalty_last_n == 0:
            return False
        header = record.header
        header.dry_multiplier, header.dry_base = params.dry_multiplier, params.dry_base
        steps = math.floor(_LOG_FLOAT32_MAX / math.log(header.dry_base)) if fp32(params.dry_base) > 1 else 0
        header.dry_allowed = min(params.dry_allowed_length, header.max_length)
        header.dry_longest = min(header.dry_allowed + min(steps, MAX_REPEAT), header.max_length)
        header.dry_window = record.window(params.dry_penalty_last_n)
        if single := [word[0] for word in map(as_ids, params.dry_breaker_ids or ()) if len(word) == 1]:
            header.breaker_bitmask = record.append_bitmask("dry_breaker_ids", single)
        if words := _backwards(_long_breakers(params)):
            if header.dry_allowed > MAX_REPEAT:  # each step looks for them among that many tokens
                raise ValueError(
                    f"with dry_breaker_ids of several tokens, dry_allowed_length must be at most {MAX_REPEAT}, "
                    f"got {params.dry_allowed_length}"
                )
            header.num_breakers = len(words)
            header.breaker_tokens = record.append_ids("dry_breaker_ids", [id_ for word in words for id_ in word])
            header.breaker_offsets = record.append(list(accumulate(map(len, words), initial=0)))
        return True


def _long_breakers(params: Params) -> list[tuple[int, ...]]:
    return [word for word in map(as_ids, params.dry_breaker_ids or ()) if len(word) > 1]


def _backwards(words: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each reversed, in order, without those that end with another: that one breaks a repeat at the same place."""
    kept: list[tuple[int, ...]] = []
    for word in sorted(word[::-1] for word in words):
        if not kept or word[: len(kept[-1])] != kept[-1]:
            kept.append(word)
    return kept
