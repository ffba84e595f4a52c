"""End ids and stop words. Every row checks for them, so they have no flag, and the header holds their place."""

from collections.abc import Iterable

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import Feature, Need, Setting, Stage, word_tokens
from trt_sampler.features.fields import Params, as_ids
from trt_sampler.features.header import STOP_INTS, STOPS_IN_HEADER
from trt_sampler.features.record import Record
from trt_sampler.layout import FinishReason


class Stops(Feature):
    stage = Stage.STOP
    settings = (
        Setting(
            "stop_token_ids",
            checks.words,
            "json",
            "end after one of these ids or id sequences",
            qualifies=("min_tokens",),
        ),
        Setting(
            "end_id",
            checks.id_or_ids,
            "json",
            "the id or ids that end the text (default: the model's)",
            qualifies=("min_tokens",),
        ),
        Setting(
            "ignore_eos", checks.boolean, "switch", "treat the end ids as ordinary tokens", qualifies=("min_tokens",)
        ),
    )

    def needs(self, params: Params) -> Iterable[Need]:
        needs = [] if params.end_id is None else [("max_stop_words", "end_id", len(params.end_ids))]
        if words := params.stop_token_ids:
            needs += ("max_stop_words", "stop_token_ids", len(words)), word_tokens("stop_token_ids", words)
        return needs

    def room(self, args: Args) -> int:
        return STOP_INTS * args.max_stop_words + args.max_word_tokens  # for all that count towards those limits

    def encode(self, params: Params, record: Record) -> bool:
        if params.end_id is None and not params.stop_token_ids:
            return False
        record.check_ids("end_id", as_ids(params.end_id))
        stops = [value for end in params.end_ids for value in (end, FinishReason.END_ID, 0, 0)]
        prefixes: list[int] = []
        for word in map(as_ids, params.stop_token_ids or ()):
            record.check_ids("stop_token_ids", word)
            stops += word[-1], FinishReason.STOP_WORDS, record.size + len(prefixes), len(word) - 1
            prefixes += word[:-1]
        record.append(prefixes)
        header, first = record.header, stops[: STOP_INTS * STOPS_IN_HEADER]
        header.stops_at, header.num_stops = record.append(stops) // 4, len(stops) // STOP_INTS
        header.first_stops[: len(first)] = first
        return True

    def lookback(self, params: Params, record: Record) -> int:
        return max((len(as_ids(word)) - 1 for word in params.stop_token_ids or ()), default=0)
