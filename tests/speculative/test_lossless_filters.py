"""Verification stays lossless where the kept set has a ceiling, is a matter of chance, or depends on the drafts."""

import functools
import itertools
import math

import pytest

from tests.sampler.helpers import final_probs
from tests.speculative.markov import speculate
from tests.speculative.test_lossless import DRAFT, TARGET, draws
from tests.statistics import assert_follows

SETTINGS = {
    "xtc": {"xtc_probability": 0.4, "xtc_threshold": 0.2, "top_n_sigma": 2.5, "eta_cutoff": 0.05},
    "typical": {
        **{"typical_p": 0.55, "epsilon_cutoff": 0.05, "temperature": 0.7, "temperature_last": True},
        **{"dry_multiplier": 0.7, "dry_allowed_length": 1, "presence_penalty": 0.4, "penalty_last_n": 1},
    },
}


@functools.cache
def next_probabilities(name, output):
    """From plain steps, with XTC's two outcomes mixed here."""
    settings, row = SETTINGS[name], TARGET[(0, *output)[-1]]
    chance = settings.get("xtc_probability", 0)
    without, always = (final_probs("cpu", row, [0], output, **settings | {"xtc_probability": x}) for x in (0, 1))
    return (1 - chance) * without + chance * always


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("rule", "with_probs"), [("rejection", False), ("block", True)])
def test_three_tokens_follow_the_target(device, rule, with_probs, name):
    count = draws(device, 500)
    tokens, firsts = speculate(
        device, rule, TARGET, DRAFT, count, depth=2, length=3, with_probs=with_probs, **SETTINGS[name]
    )
    exact = [
        math.prod(next_probabilities(name, output[:at])[output[at]] for at in range(3))
        for output in itertools.product(range(4), repeat=3)
    ]
    assert_follows((tokens @ tokens.new_tensor([16, 4, 1])).bincount(minlength=64), exact)
    assert {1, 2} <= set(firsts.tolist())  # some drafts were rejected, and some accepted
