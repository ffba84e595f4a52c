"""Pearson's chi-square test of drawn tokens against exact probabilities."""

import numpy as np
import torch
from scipy import stats

SIGNIFICANCE = 1e-5  # a few hundred such tests run, so a right sampler must rarely fail one
LEAST_EXPECTED = 10  # rarer outcomes are pooled, or the statistic would not follow chi-square


def p_value(counts, probs):
    """The chance of counts at least this far from `probs`: 0 if an outcome of probability 0 was drawn.

    Both are lists, arrays or tensors of one shape. `probs` is normalised here.
    """
    counts, probs = _flat(counts), _flat(probs)
    assert counts.shape == probs.shape, f"{len(counts)} counts for {len(probs)} probabilities"
    assert counts.sum() > 0, "nothing was drawn"
    if counts[probs == 0].any():
        return 0.0
    order = np.argsort(probs)[np.count_nonzero(probs == 0) :]
    if len(order) == 1:
        return 1.0
    observed, expected = counts[order], probs[order] / probs.sum() * counts.sum()
    pooled = max(np.count_nonzero(expected < LEAST_EXPECTED), 1 + np.searchsorted(expected.cumsum(), LEAST_EXPECTED))
    starts = [0, *range(pooled, len(expected))]
    assert len(starts) > 1, "too few draws to tell any two outcomes apart"
    return float(stats.chisquare(np.add.reduceat(observed, starts), np.add.reduceat(expected, starts)).pvalue)


def assert_follows(counts, probs):
    chance = p_value(counts, probs)
    counts, probs = _flat(counts), _flat(probs)
    assert chance > SIGNIFICANCE, (
        f"p = {chance:.3g} over {counts.sum():.0f} draws\n"
        f"drawn:    {np.round(counts / counts.sum(), 4)}\nexpected: {np.round(probs / probs.sum(), 4)}"
    )


def _flat(values):
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").numpy().ravel()
