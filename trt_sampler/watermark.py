"""Finds the mark that `SamplingParams.watermark_key` leaves in a text. It needs no model, GPU or FlashInfer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.reference.features.watermark import digest, keyed_noise
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.features import SETTINGS

__all__ = ["Detection", "detect"]


@dataclass(frozen=True)
class Detection:
    """p_value:       the chance that text written without the key scores this high. Below about 1e-308 it is 0.
    log10_p_value: its logarithm, which stays accurate there.
    score:         the sum over the scored tokens. Without a mark, each adds 1 on average.
    num_scored:    how many tokens were scored: one for each distinct context.
    """

    p_value: float
    log10_p_value: float
    score: float
    num_scored: int


_NOTHING_SCORED = Detection(1.0, 0.0, 0.0, 0)


def detect(
    token_ids: Sequence[int] | np.ndarray | Tensor, *, key: int, context: int = 4, seen: set[int] | None = None
) -> Detection:
    """Tests one text for the mark of this `watermark_key` and `watermark_context`.

    token_ids: the output or any stretch of it, without padding. Unmarked tokens, such as a prompt's, only dilute it.
    seen:      one set, empty at first, for all texts that are tested together. A phrase that several of them share is
               then evidence only for the first, and cannot raise a false alarm in each.

    A text of `context` tokens or fewer gets a p-value of 1. Raises ValueError on bad input, and never shows the key.
    """
    key = SETTINGS["watermark_key"].check("key", key) % 2**64
    context = SETTINGS["watermark_context"].check("context", context)
    tokens = np.array(checks.integers("token_ids", token_ids, high=MAX_VOCAB_SIZE - 1), np.uint64)
    if len(tokens) <= context:
        return _NOTHING_SCORED
    # Equal contexts have equal noise, so only the first of them gives a score that is independent of the others.
    digests, firsts = np.unique(digest(tokens[at : at - context] for at in range(context)), return_index=True)
    scored = tokens[firsts + context]
    if seen is not None:
        phrases = digest([digests, scored]).tolist()
        is_new = np.array([phrase not in seen for phrase in phrases])
        seen.update(phrases)
        digests, scored = digests[is_new], scored[is_new]
    if not len(scored):
        return _NOTHING_SCORED
    noise = keyed_noise(key, np.tile(digests, 2))  # a token takes two hashes: its strip's and its own
    exponentials = noise.exponentials(torch.from_numpy(scored.astype(np.int64))).numpy()
    score = float(-np.log(-np.expm1(-exponentials)).sum())
    log_p_value = _log_gamma_tail(len(digests), score)
    return Detection(math.exp(log_p_value), log_p_value / math.log(10), score, len(digests))


def _log_gamma_tail(count: int, score: float) -> float:
    """Gamma(count, 1) exceeds `score` as often as Poisson(score) is less than `count`."""
    events = torch.arange(count, dtype=torch.float64, device="cpu")
    return min(float((events.xlogy(score) - (events + 1).lgamma() - score).logsumexp(0)), 0.0)
