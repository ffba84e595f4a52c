"""Bans the token that would complete a bad word."""

import math
from itertools import pairwise

from torch import Tensor

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.slot import ends_with


def apply(row: Tensor, context: Context) -> None:
    header, items = context.header, context.slot.items
    offsets = items(header.bad_offsets, header.num_bad_words + 1).tolist()
    tokens = items(header.bad_tokens, header.bad_tokens_width).tolist()
    # Only an engine can give offsets that lie outside the tokens, or ids outside the vocabulary.
    for word in (tokens[start:end] for start, end in pairwise(offsets) if 0 <= start < end <= len(tokens)):
        if 0 <= word[-1] < len(row) and ends_with(context.history, word[:-1], max(header.bad_words_from, 0)):
            row[word[-1]] = -math.inf
