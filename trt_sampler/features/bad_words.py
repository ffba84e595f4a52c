"""Bans the token that would complete a bad word."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import INT, LIST, Feature, Need, Setting, Stage, word_tokens
from trt_sampler.features.fields import Params, as_ids
from trt_sampler.features.record import Record


class BadWords(Feature):
    stage = Stage.BAN
    settings = (Setting("bad_token_ids", checks.words, "json", "ban ids or id sequences, as in [5, [6, 7]]"),)
    # Word i is the tokens from offset i up to offset i + 1. It may not begin before position `bad_words_from`.
    parameters = (
        ("bad_tokens", LIST),
        ("bad_offsets", LIST),
        ("num_bad_words", INT),
        ("bad_words_from", INT),
        ("bad_tokens_width", INT),
    )
    from_tensors = True

    def needs(self, params: Params) -> Iterable[Need]:
        words = params.bad_token_ids
        return (("max_bad_words", "bad_token_ids", len(words)), word_tokens("bad_token_ids", words)) if words else ()

    def room(self, args: Args) -> int:
        return 2 * args.max_bad_words + 1  # the stops make room for `max_word_tokens`

    def extra_edits(self, args: Args) -> int:
        return args.max_bad_words

    def encode(self, params: Params, record: Record) -> bool:
        if not params.bad_token_ids:
            return False
        words = list(map(as_ids, params.bad_token_ids))
        record.header.num_bad_words, record.header.bad_tokens_width = len(words), sum(map(len, words))
        record.header.bad_tokens = record.append_ids("bad_token_ids", [token for word in words for token in word])
        record.header.bad_offsets = record.append(list(accumulate(map(len, words), initial=0)))
        return True

    def lookback(self, params: Params, record: Record) -> int:
        return max(len(as_ids(word)) for word in params.bad_token_ids or ()) - 1

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.num_bad_words > 0
