"""Beam steps, with parents and cache indirection compared after each."""

import math
import random

import pytest
import torch

from tests.backends.test_settings import halve_after_odd_tokens, likely_rows
from tests.backends.twins import ONE_BATCH, Twins, pool_model
from tests.cases import make_bitmask, make_logits, random_params
from tests.support import add, decode, make_sampler, toy_model

BEAMS = {"use_beam_search": True}


def exact_rows(pattern, vocab, dtype=torch.bfloat16):
    """Rows that are their own log-softmax, in whole numbers. Sums are exact, so all devices tie alike."""
    pool = make_logits(pattern, 16, vocab)
    pool = (pool - pool.amax(1, keepdim=True)).round() - 120
    return pool.scatter_(1, torch.arange(16)[:, None] * 37 % vocab, 0.0).to(dtype)


@pytest.mark.parametrize("pattern", ["real", "flat", "mostly_banned"])
@pytest.mark.parametrize(
    ("width", "vocab"), [(1, 1000), (2, 7), (4, 128_256), (33, 50_257), (64, 33), (200, 5003), (1024, 2003)]
)
def test_widths_with_ties(kernel_device, width, vocab, pattern):
    shapes = {} if width < 100 else {"shapes": ONE_BATCH}
    twins = Twins(vocab, kernel_device, max_beam_width=width, max_num_sequences=width, **shapes)
    ends = [37 % vocab, 74 % vocab, 1]
    twins.add(BEAMS | {"n": min(width, 40), "best_of": width, "end_id": ends, "max_tokens": 4 - (width > 500)})
    twins.run(pool_model(exact_rows(pattern, vocab)), 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"beam_width_array": [3, 100, 7, 50]},
        {"beam_search_diversity_rate": 0.5},
        {"beam_search_diversity_rate": -2.0},
        {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 1.0},
        {"no_repeat_ngram_size": 2, "bad_token_ids": [[0, 37], [37, 74, 1]]},
        {"stop_token_ids": [[0, 0], [37, 1], [1, 74, 0], [2]], "min_tokens": 2, "length_penalty": 1.0},
        {"end_id": list(range(0, 256)), "early_stopping": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_wide_beams_with_settings(kernel_device, settings):
    twins = Twins(601, kernel_device, ONE_BATCH, max_beam_width=100, max_num_sequences=100)
    twins.add(BEAMS | {"n": 30, "best_of": 100, "max_tokens": 6, "logprobs": 2} | settings, [5, 0, 37])
    twins.run(pool_model(exact_rows("clustered", 601, torch.float32)), 6)


@pytest.mark.parametrize("masked", [False, True], ids=["free", "bitmask"])
@pytest.mark.parametrize("vocab", [7, 1000, 20_011])
def test_random_mixes_beside_samples(kernel_device, vocab, masked):
    rng, (pool, ids) = random.Random(vocab + masked), likely_rows("real", vocab, torch.float32, seed=5)
    twins = Twins(vocab, kernel_device, max_beam_width=6, max_num_sequences=128)
    for at in range(18):
        twins.add(
            random_params(rng, vocab, ids=ids, max_beams=6 if at % 3 else 0),
            rng.choices(ids, k=rng.randint(1, 6)),
            logits_processors=[halve_after_odd_tokens] if at % 7 == 1 else None,
        )
    shared, own = pool_model(pool), toy_model(vocab, scale=0.5)  # rows that differ, or sums would nearly tie
    twins.run(
        lambda prefixes: shared(prefixes) + own(prefixes),
        8,
        masks=(lambda rows, step: make_bitmask(rows, vocab, step)) if masked else None,
    )


def test_a_long_search_with_penalties(kernel_device):
    twins = Twins(50, kernel_device, ONE_BATCH, max_beam_width=5)
    twins.add(BEAMS | {"n": 5, "max_tokens": 60, "frequency_penalty": 0.3, "no_repeat_ngram_size": 3})
    twins.add(BEAMS | {"n": 4, "max_tokens": 60, "bad_token_ids": [[a, a + 1, 3] for a in range(40)]}, [1])
    twins.run(toy_model(50), 60)


def test_bad_rows(kernel_device):
    twins = Twins(1000, kernel_device, max_beam_width=4)
    for prompt in range(3):
        twins.add(BEAMS | {"n": 4, "max_tokens": 4}, [prompt])
    twins.run(toy_model(1000), 1)
    logits = make_logits("real", 12, 1000)
    logits[1, 999], logits[2], logits[4:8, 0] = math.nan, -math.inf, math.inf
    twins.step(logits)
    twins.run(toy_model(1000), 2)


def test_wide_beams_on_inexact_rows(kernel_device):
    """Near ties may swap places, so the beams are compared as a set."""

    def search(device):
        sampler = make_sampler(3001, device, max_beam_width=256, max_num_sequences=256)
        (request,) = decode(sampler, [add(sampler, n=256, max_tokens=3, **BEAMS)], toy_model(3001))
        return {tuple(output.token_ids): output.score for output in request.outputs}

    assert search(kernel_device) == pytest.approx(search("cpu"), abs=1e-4)
