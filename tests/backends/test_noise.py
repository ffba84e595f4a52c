"""The noise behind the race: its generator, its distribution and its ends."""

import numpy as np
import pytest
import torch
from scipy import stats

from tests.sampler.helpers import INF, random_logits, resume, tokens_of
from tests.statistics import SIGNIFICANCE, assert_follows
from tests.support import add, make_sampler, step
from trt_sampler.backends.reference.noise import Noise, exponential, philox
from trt_sampler.common.constants import STRIP
from trt_sampler.layout import Purpose

ONES = 2**32 - 1
TOKEN_BIT = 2**31


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for Philox4x32-10; the key's first word is the seed's low half
        ((0, 0, 0, 0), 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            0x299F31D0_A4093822,
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
@pytest.mark.parametrize("word", [int, lambda value: np.array([value], np.uint64)], ids=["int", "array"])
def test_philox_gives_the_known_answers(counter, key, expected, word):
    assert np.ravel(philox(tuple(map(word, counter)), key)).tolist() == list(expected)


def noise_of(**fields):
    return Noise(**{"seed": 5, "position": 9, "sample": 0, **fields}).exponentials(torch.arange(4096 * STRIP)).numpy()


def test_noise_is_exponential():
    assert stats.kstest(noise_of(), "expon").pvalue > SIGNIFICANCE


def test_a_strip_is_like_32_independent_exponentials():
    strips = noise_of().reshape(-1, STRIP)
    assert stats.kstest(strips.min(1) * STRIP, "expon").pvalue > SIGNIFICANCE
    assert stats.kstest(strips.sum(1), "gamma", (STRIP,)).pvalue > SIGNIFICANCE
    assert_follows(np.bincount(strips.argmin(1)), np.ones(STRIP))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 6},
        {"seed": 5 + 2**32},
        {"position": 10},
        {"sample": 1},
        {"purpose": Purpose.DRAFT},
        {"depth": 1},
    ],
    ids=str,
)
def test_each_part_of_the_counter_gives_unrelated_noise(change):
    assert stats.pearsonr(noise_of(), noise_of(**change)).pvalue > SIGNIFICANCE


def test_a_tokens_noise_does_not_depend_on_which_others_are_kept():
    ids = torch.tensor([70, 3, 4095])
    assert Noise(5, 9, 0).exponentials(ids).tolist() == noise_of()[ids].tolist()


@pytest.mark.parametrize("word", [0, ONES])
def test_noise_is_positive_and_finite_in_fp32_at_both_ends(word):
    assert 0 < np.float32(exponential(word) / STRIP) < INF


@pytest.mark.parametrize(
    ("index", "seed"),
    [  # found by search: at position 1 these give strip 0, token 1 or token 2 a word within 128 of either end
        (0, 31805070),
        (0, 36842616),
        (TOKEN_BIT | 1, 24845433),
        (TOKEN_BIT | 1, 25989618),
        (TOKEN_BIT | 2, 65015456),
        (TOKEN_BIT | 2, 14150854),
    ],
)
def test_extreme_noise_cannot_lift_a_hopeless_token(device, index, seed):
    assert not 128 <= philox((index, 1, 0, 0), seed)[0] <= ONES - 128
    row = torch.tensor([0, -INF, -40, 1])
    sampler = make_sampler(4, device)
    request = add(sampler, temperature=1, seed=seed)
    step(sampler, [request], row[None])
    winner = (row - Noise(seed, 1, 0).exponentials(torch.arange(4)).log()).argmax().item()
    assert tokens_of(request) == [winner]
    assert winner in (0, 3)


@pytest.mark.parametrize("seed", [0, 2**63 + 11, -3])
def test_the_draw_is_a_race_keyed_by_seed_position_and_sample(device, seed):
    row = random_logits(300)
    sampler = make_sampler(300, device)
    request = resume(sampler, prompt=[4, 5, 6], temperature=1.7, seed=seed, n=4)
    step(sampler, [request], row.expand(4, -1))
    noises = [Noise(seed % 2**64, 3, sample).exponentials(torch.arange(300)) for sample in range(4)]
    assert [output.token_ids for output in request.outputs] == [
        [(row / 1.7 - noise.log()).argmax().item()] for noise in noises
    ]
