"""Which draws carry the mark, that it distorts none, and the detector."""

import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats

from tests.backends.twins import slots_of
from tests.sampler.helpers import SMALL_RECORDS, random_logits, resume, tokens_of
from tests.speculative.markov import one_step
from tests.statistics import SIGNIFICANCE, assert_follows
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import SamplingParams
from trt_sampler.common.constants import WATERMARK_MEMORY
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.watermark import Detection, detect

VOCAB, KEY = 200, 0xC0FF_EE12_3456_789A
MODEL = toy_model(VOCAB)
MARKED = {"temperature": 1.0, "watermark_key": KEY}


def write(device, length=64, **params):
    sampler = make_sampler(VOCAB, device)
    return tokens_of(decode(sampler, [add(sampler, max_tokens=length, **params)], MODEL)[0])


def next_tokens(device, output, prompt=(0,), seeds=6, **params):
    """What each seed draws from a flat row after these tokens."""
    sampler = make_sampler(1000, device, max_num_sequences=seeds, max_seq_len=len(prompt) + len(output) + 1)
    requests = [resume(sampler, prompt, output, seed=seed, **{"temperature": 1.0, **params}) for seed in range(seeds)]
    step(sampler, requests, torch.zeros(seeds, 1000))
    return [tokens_of(request)[-1] for request in requests]


def marked_tokens(device, output, prompt=(0,), seeds=6, **params):
    """Those that differ from what the same seed draws without a key."""
    plain, marked = (next_tokens(device, output, prompt, seeds, **each) for each in ({}, MARKED | params))
    return [token for token, own in zip(marked, plain, strict=True) if token != own]


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 20}, {"top_p": 0.9}, {"typical_p": 0.9}, {"repetition_penalty": 1.3}, {"watermark_context": 9}],
    ids=str,
)
def test_the_mark_is_found_with_its_own_key_and_context_only(device, settings):
    tokens, context = write(device, **MARKED, **settings), settings.get("watermark_context", 4)
    assert detect(tokens, key=KEY, context=context).p_value < 1e-12
    assert detect(tokens, key=KEY + 1, context=context).p_value > 1e-3
    assert detect(tokens, key=KEY, context=context + 1).p_value > 1e-3


def test_the_mark_survives_cutting_and_pasting():
    tokens = write("cpu", 60, **MARKED)
    assert detect([*range(30), *tokens[40:], 7, *tokens[10:30]], key=KEY).p_value < 1e-8


@pytest.mark.parametrize(
    ("settings", "probs"),
    [({}, [0.4, 0.3, 0.2, 0.07, 0.03]), ({"top_p": 0.8, "temperature": 0.5}, [0.64, 0.36, 0, 0, 0])],
    ids=["whole", "filtered"],
)
def test_over_keys_a_marked_draw_follows_the_row(device, settings, probs):
    """The keys count up and the seed is one that leaves the draw marked, so only the key's hash can spread them."""
    ids, size = [3, 17, 31, 32, 70], 1500
    sampler = make_sampler(80, device, max_num_sequences=size, max_seq_len=48, **SMALL_RECORDS)
    settings = {"temperature": 1.0, "seed": 1, **settings}
    requests = [resume(sampler, output=range(40), watermark_key=key, **settings) for key in range(size)]
    row = torch.zeros(80).index_put((torch.tensor(ids),), torch.tensor([0.4, 0.3, 0.2, 0.07, 0.03])).log()
    step(sampler, requests, row.expand(size, -1))
    drawn = [tokens_of(request)[-1] for request in requests]
    assert_follows([drawn.count(token) for token in ids], probs)


def test_under_one_key_a_draw_is_marked_or_follows_the_row(device):
    """The coin that leaves a draw unmarked must not lean on that draw's noise."""
    probs, size = np.array([0.4, 0.3, 0.2, 0.1]), 600
    sampler = make_sampler(4, device, max_num_sequences=size, max_seq_len=8, **SMALL_RECORDS)
    requests = [resume(sampler, output=[0, 1, 2, 3, 0, 0], seed=seed, **MARKED) for seed in range(size)]
    step(sampler, requests, torch.tensor(probs).float().log().expand(size, -1))
    counts, unmarked = np.bincount([tokens_of(request)[-1] for request in requests]), 1 / 16 + 3 / 6
    assert_follows(counts, unmarked * probs + (1 - unmarked) * (np.arange(4) == counts.argmax()))


def test_a_marked_draw_goes_by_the_key_and_the_context_alone(device):
    start = list(range(50, 80))
    (token,) = set(marked_tokens(device, [*start, 1, 2, 3, 4]))
    assert set(marked_tokens(device, [*start, 9, 2, 3, 4, 1, 2, 3, 4], [1, 2, 3, 4, 5])) == {token}
    assert set(marked_tokens(device, [*start, 1, 2, 3, 4], watermark_key=KEY - 2**64)) == {token}
    assert token not in marked_tokens(device, [*start, 0, 2, 3, 4])


@pytest.mark.parametrize(("length", "share"), [(4, 3 / 16), (48, 7 / 8)])
def test_the_share_of_marked_draws_grows_with_the_output(device, length, share):
    count = len(marked_tokens(device, range(length), seeds=150))
    assert_follows([count, 150 - count], [share, 1 - share])


@pytest.mark.parametrize("apart", ["n", "seed"])
def test_samples_that_begin_alike_part_and_each_is_marked(device, apart):
    def samples():
        sampler, settings = make_sampler(VOCAB, device), {"forced_token_ids": range(6), "max_tokens": 48, **MARKED}
        choices = [{"n": 8, "seed": 1}] if apart == "n" else [{"seed": seed} for seed in range(8)]
        requests = decode(sampler, [add(sampler, **settings, **choice) for choice in choices], MODEL)
        return [tuple(output.token_ids) for request in requests for output in request.outputs]

    texts = samples()
    assert len({text[:20] for text in texts}) == 8
    assert max(detect(text, key=KEY).p_value for text in texts) < 1e-8
    assert samples() == texts


@pytest.mark.parametrize(
    "output",
    [[], [1, 2, 3], [1, 2, 3, 4, *range(9, 50), 1, 2, 3, 4], [*range(9, 50), 1, 1, 1, 1, 1]],
    ids=["first", "fourth", "repeated", "overlapping"],
)
def test_the_first_and_repeated_contexts_take_the_requests_own_noise(device, output):
    prompt = [5, 6, 7, 8, 9]
    assert not marked_tokens(device, output, prompt)


@pytest.mark.parametrize(("length", "is_marked"), [(WATERMARK_MEMORY, False), (WATERMARK_MEMORY + 1, True)])
def test_a_context_is_marked_again_once_it_has_left_the_memory(device, length, is_marked):
    output = [1, 2, 3, 4, *[9] * (length - 8), 1, 2, 3, 4]
    assert bool(marked_tokens(device, output)) == is_marked


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.0}, {"top_k": 1}], ids=str)
def test_a_greedy_request_refuses_a_key_but_a_stored_one_opens(settings):
    with pytest.raises(ValueError, match=r"^watermark_key .* greedy") as raised:
        SamplingParams(watermark_key=987654321, **settings)
    assert "987654321" not in str(raised.value)
    stored = SamplingParams(**settings)
    vars(stored)["watermark_key"] = KEY
    assert pickle.loads(pickle.dumps(stored)) == SamplingParams(**settings)


@pytest.mark.parametrize("with_probs", [False, True], ids=["logits", "probs"])
@pytest.mark.parametrize("acceptance", ["strict", "auto", "rejection", "block"])
def test_speculation_keeps_the_marked_tokens_under_every_lossless_rule(device, acceptance, with_probs):
    target, length = random_logits(VOCAB, VOCAB).to(device), 48
    draft = target + random_logits(VOCAB, VOCAB, scale=0.3, seed=1).to(device)
    sampler = make_sampler(VOCAB, device, max_draft_len=3, acceptance=acceptance)
    plain, drafted = (add(sampler, max_tokens=length, seed=1, **MARKED) for _ in range(2))
    decode(sampler, [plain], lambda prefixes: target[[prefix[-1] for prefix in prefixes]])

    worker, slots, tokens, steps = SpecWorkerBase(sampler), slots_of(sampler, [drafted]), [0], 0
    while len(tokens) <= length and steps < length:
        emitted, counts = one_step(worker, slots, slots.new_tensor(tokens[-1:]), target, draft, 3, with_probs)
        tokens, steps = tokens + emitted[0, : int(counts[0])].tolist(), steps + 1
    assert tokens[1:] == tokens_of(plain)
    assert detect(tokens[1:], key=KEY).p_value < 1e-12
    if acceptance in ("strict", "auto") and not with_probs:  # the drafter races on the marked noise too
        assert steps < length / 2.5


@pytest.mark.parametrize(
    "tokens",
    [[1, 2, 3, 4, 5], list(range(200)), [1, 2, 3] * 60, random.Random(0).choices(range(3), k=300)],
    ids=["one score", "counting", "a loop", "three tokens"],
)
def test_over_keys_the_p_values_of_an_unmarked_text_are_uniform(tokens):
    assert stats.kstest([detect(tokens, key=key).p_value for key in range(300)], "uniform").pvalue > SIGNIFICANCE


def test_over_texts_the_p_values_for_one_key_are_uniform():
    texts = np.random.default_rng(0).integers(50_000, size=(500, 60))
    assert stats.kstest([detect(text, key=KEY).p_value for text in texts], "uniform").pvalue > SIGNIFICANCE


def test_each_context_is_scored_once():
    once = detect([1, 2, 3, 1, 2, 3, 1], key=KEY)
    assert once.num_scored == 3
    assert detect([1, 2, 3] * 50 + [7], key=KEY) == once


def test_a_phrase_that_texts_share_is_evidence_for_the_first_alone():
    shared, seen = write("cpu", **MARKED), set()  # as if the key were unlucky for this phrase
    texts = [[*shared, *own] for own in np.random.default_rng(0).integers(50_000, size=(50, 20))]
    first, *others = (detect(text, key=KEY, seen=seen) for text in texts)
    assert first == detect(texts[0], key=KEY)
    assert {each.num_scored for each in others} == {20}
    assert stats.kstest([each.p_value for each in others], "uniform").pvalue > SIGNIFICANCE
    assert detect(texts[0], key=KEY, seen=seen).p_value == 1


def test_the_p_value_is_accurate_in_long_texts_and_far_into_the_tail():
    long = detect(np.random.default_rng(0).integers(50_000, size=200_000), key=KEY)
    assert long.p_value == pytest.approx(stats.gamma.sf(long.score, 199_996), rel=1e-7)

    sampler = make_sampler(4000, max_seq_len=256)
    tokens = tokens_of(decode(sampler, [add(sampler, max_tokens=200, **MARKED)], lambda _: torch.zeros(1, 4000))[0])
    small, smaller = detect(tokens[:90], key=KEY), detect(tokens, key=KEY)
    assert 0 < small.p_value < 1e-120
    assert small.p_value == pytest.approx(stats.gamma.sf(small.score, 86), rel=1e-9, abs=0)
    # scipy's tail underflows here, so it is taken as Tricomi's function times exp(-x).
    count, score = 196, smaller.score
    log_tail = count * math.log(score) - score + math.log(special.hyperu(1, count + 1, score)) - math.lgamma(count)
    assert (smaller.p_value, smaller.log10_p_value) == (0, pytest.approx(log_tail / math.log(10), rel=1e-9))


@pytest.mark.parametrize("tokens", [[], [1, 2, 3, 4]])
def test_a_text_with_nothing_to_score_has_a_p_value_of_1(tokens):
    assert detect(tokens, key=KEY) == Detection(p_value=1, log10_p_value=0, score=0, num_scored=0)


def test_any_sequence_of_ids_and_both_signs_of_a_key_give_one_result(device):
    expected = detect(list(range(20)), key=2**64 - 1)
    for tokens in (range(20), np.arange(20, dtype=np.uint8), torch.arange(20, dtype=torch.int32, device=device)):
        assert detect(tokens, key=-1) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_ids": "some text"}, "token_ids must be a list"),
        ({"token_ids": [1, -100]}, r"token_ids\[1\] must be in \[0, 1048575\], got -100"),
        ({"token_ids": [1.5]}, r"token_ids\[0\] must be an integer"),
        ({"token_ids": torch.zeros(2, 9, dtype=torch.int64)}, r"token_ids\[0\] must be an integer"),
        ({"key": None}, "key must be"),
        ({"key": "987654321"}, "key must be"),
        ({"key": 987654321 * 10**20}, "key must be"),
        ({"context": 0}, r"context must be in \[1, 64\]"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_the_key_is_not_shown(arguments, message):
    with pytest.raises(ValueError, match=message) as raised:
        detect(**{"token_ids": [1] * 9, "key": 987654321} | arguments)
    assert "987654321" not in str(raised.value)


def test_detection_needs_no_flashinfer_transformers_or_scipy():
    script = """
import sys
sys.modules.update(flashinfer=None, transformers=None, scipy=None)
import trt_sampler
print(trt_sampler.watermark.detect(range(9), key=1).num_scored)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr
