"""Token histories that look like text."""

import numpy as np

ZIPF_EXPONENT, ZIPF_OFFSET = 1.3, 4
PHRASE, PHRASES_EVERY = 8, 64  # one phrase in eight is a copy of an earlier one
STRIDE = 61
BEST = 3


def make_histories(rows, length):
    """int32 [len(rows), length]. Each is a stretch of one text, and ends in its row's best tokens.

    Frequencies follow Zipf's law, in the order of the rows' mean logit. So a row's likely tokens are often frequent
    ones, as they are after a real text.
    """
    (count, vocab), rng = rows.shape, np.random.default_rng(0)
    weights = (np.arange(vocab) + ZIPF_OFFSET) ** -ZIPF_EXPONENT
    by_frequency = rows.mean(0).argsort(descending=True, stable=True).int().cpu().numpy()
    text = rng.choice(by_frequency, length + STRIDE * count, p=weights / weights.sum())
    for at in range(PHRASES_EVERY, len(text) - PHRASE, PHRASES_EVERY):
        source = rng.integers(at - PHRASE)
        text[at : at + PHRASE] = text[source : source + PHRASE]
    histories = np.lib.stride_tricks.sliding_window_view(text, length)[::STRIDE][:count].copy()
    histories[:, -BEST:] = rows.topk(BEST).indices.cpu().numpy()
    return histories
