"""Marked text is kept for years, so golden/watermark.json never changes, not even with --update-golden.

The first part of this file follows docs/watermark.md in plain Python, and shares no code with the package.
"""

import json
import math
from pathlib import Path

import pytest
from scipy import stats

from tests.sampler.helpers import resume, tokens_of
from tests.support import make_sampler, step
from trt_sampler.watermark import detect

GOLDEN = json.loads((Path(__file__).parents[2] / "golden" / "watermark.json").read_text(encoding="utf-8"))
WORD = 2**32


def philox(counter, key):
    words, keys = list(counter), [key % WORD, key // WORD]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(words[0] * 0xD2511F53, WORD), divmod(words[2] * 0xCD9E8D57, WORD)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % WORD, (keys[1] + 0xBB67AE85) % WORD]
    return words


def hash_of(context):
    value = 0
    for token in context:
        high, low = divmod((value + token + 1) * 0x9E3779B97F4A7C15 % 2**64, WORD)
        value = high * WORD + (low ^ high)
    return value


def exponential(key, context, token):
    high, low = divmod(hash_of(context), WORD)
    least, place, _, _ = philox([token // 32, low, high, 5], key)
    own = philox([token + 2**31, low, high, 5], key)[0]
    least, own = (-math.log1p(-(word + 0.5) / WORD) for word in (least, own))
    return least / 32 + (0 if token % 32 == place % 32 else own)


def is_marked(seed, position, output_length):
    return (philox([0, position, 0, 5], seed)[0] + 0.5) / WORD >= 1 / 16 + 3 / output_length


def scores(key, size, tokens):
    firsts = {}
    for at in range(size, len(tokens)):
        firsts.setdefault(tuple(tokens[at - size : at]), tokens[at])
    return [-math.log(1 - math.exp(-exponential(key, *pair))) for pair in firsts.items()]


def logits_of(vocab_size):
    return [(token * 7 % 11) / 4 for token in range(vocab_size)]


def winner(key, context, logits):
    return max(range(len(logits)), key=lambda token: logits[token] - math.log(exponential(key, context, token)))


def test_this_philox_gives_the_known_answer_of_random123():
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0x299F31D0_A4093822
    assert philox(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("case", GOLDEN["noise"], ids=lambda case: case["hash"])
def test_the_noise_of_one_token(case):
    key, context, token = case["key"], case["context"], case["token"]
    assert f"{hash_of(context):#018x}" == case["hash"]
    assert exponential(key, context, token) == pytest.approx(case["E"], rel=1e-9)
    # A single score is exponential, so its p-value is 1 - exp(-E).
    found = detect([*context, token], key=key, context=len(context))
    assert -math.log1p(-found.p_value) == pytest.approx(case["E"], rel=1e-9)


@pytest.mark.parametrize("case", GOLDEN["texts"], ids=lambda case: f"context {case['context']}")
def test_a_stored_text_is_written_and_detected_as_ever(device, case):
    key, size, tokens, logits = case["key"], case["context"], case["tokens"], logits_of(case["vocab_size"])
    assert [winner(key, tokens[at - size : at], logits) for at in range(size, len(tokens))] == tokens[size:]
    each = scores(key, size, tokens)
    stored = pytest.approx([case["score"], case["p_value"]], rel=1e-9, abs=0)
    assert [sum(each), stats.gamma.sf(sum(each), len(each))] == stored

    found = detect(tokens, key=key, context=size)
    assert [found.score, found.p_value] == stored

    seed = next(seed for seed in range(9) if is_marked(seed, position=101, output_length=100))
    sampler, marking = make_sampler(len(logits), device), {"watermark_key": key, "watermark_context": size}
    outputs = [[3] * (100 - size) + tokens[at - size : at] for at in range(size, len(tokens))]
    requests = [resume(sampler, output=output, temperature=1.0, seed=seed, **marking) for output in outputs]
    step(sampler, requests, [logits] * len(requests))
    assert [tokens_of(request)[-1] for request in requests] == tokens[size:]
