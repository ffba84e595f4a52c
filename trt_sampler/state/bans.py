"""Bans that need no word list: allowed ids and repeated n-grams."""

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.layout import bitmask_words, pack_bitmask
from trt_sampler.params import SamplingParams
from trt_sampler.state.record import Record


def capacity(args: Args) -> int:
    return bitmask_words(args.vocab_size)


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    header = record.header
    if params.no_repeat_ngram_size:
        header.ngram = min(params.no_repeat_ngram_size, header.max_length + 1)
        header.lookback = header.max_length
    if params.allowed_token_ids is not None:
        ids = np.array(params.allowed_token_ids)
        checks.in_vocabulary("allowed_token_ids", ids.max(), args.vocab_size)
        allowed = np.zeros(args.vocab_size, bool)
        allowed[ids] = True
        header.allowed_at = record.append(pack_bitmask(allowed))
