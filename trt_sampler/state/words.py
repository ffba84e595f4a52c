"""End ids, stop words, bad words and top-p reset ids: one list, matched against the latest tokens."""

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.layout import WORD_INTS, Flag, WordKind
from trt_sampler.params import SamplingParams, as_ids
from trt_sampler.state.record import Record


def capacity(args: Args) -> int:
    return WORD_INTS * (args.max_stop_words + args.max_bad_words) + args.max_word_tokens


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    ends, stops, bad = params.end_ids, params.stop_token_ids or (), params.bad_token_ids or ()
    resets = as_ids(params.top_p_reset_ids)
    checks.in_vocabulary("end_id", max(as_ids(params.end_id), default=0), args.vocab_size)
    count = len(ends) + len(stops) + len(resets)
    checks.within_limit(
        "stop_token_ids, with end_id and top_p_reset_ids,", count, "max_stop_words", args.max_stop_words
    )
    checks.within_limit("bad_token_ids", len(bad), "max_bad_words", args.max_bad_words)

    header = record.header
    entries: list[int] = []
    prefixes: list[int] = []
    total = 0
    prefixes_at = record.size + WORD_INTS * (count + len(bad))
    for name, kind, words in (
        ("end_id", WordKind.END, ends),
        ("stop_token_ids", WordKind.STOP, stops),
        ("bad_token_ids", WordKind.BAD, bad),
        ("top_p_reset_ids", WordKind.TOP_P_RESET, resets),
    ):
        for word in words:
            *prefix, last = ids = as_ids(word)
            checks.in_vocabulary(name, max(ids), args.vocab_size)
            entries += (last, kind, prefixes_at + len(prefixes), len(prefix))
            prefixes += prefix
            total += len(ids) if prefix else 0
            header.lookback = max(header.lookback, len(prefix))
    checks.within_limit("stop_token_ids, with bad_token_ids,", total, "max_word_tokens", args.max_word_tokens)
    header.words_at = record.append(entries)
    record.append(prefixes)
    header.num_words = len(entries) // WORD_INTS
    header.num_endings = len(ends) + len(stops)
    if bad:
        header.flags |= Flag.BAD_WORDS
