"""Bias, penalties, bans, stops and scores together, over several steps."""

import random

import pytest
import torch

from tests.backends.twins import Twins, differences, pool_model
from tests.cases import make_bitmask, make_logits, random_params
from tests.support import make_sampler
from trt_sampler import Request, SamplingParams


def likely_rows(pattern, vocab, dtype, seed):
    """Rows that share their best tokens, and those tokens, so that histories and bans meet them."""
    pool = make_logits(pattern, 16, vocab, seed=seed)
    ids = random.Random(seed).sample(range(vocab), min(vocab, 12))
    pool[:, ids] = pool.max() + make_logits("tied", 16, len(ids), seed=seed) / 2
    return pool.to(dtype), ids


def halve_after_odd_tokens(token_ids, logits):
    return logits / 2 if token_ids[-1] % 2 else logits.roll(1)


@pytest.mark.parametrize("masked", [False, True], ids=["free", "bitmask"])
@pytest.mark.parametrize(
    ("vocab", "dtype", "pattern"),
    [
        (7, torch.float32, "real"),
        (33, torch.bfloat16, "tied"),
        (1000, torch.float16, "negative"),
        (1000, torch.float32, "mostly_banned"),
        (5003, torch.bfloat16, "flat"),
        (5003, torch.float32, "signed_zeros"),
        (50_257, torch.float16, "clustered"),
        (128_256, torch.bfloat16, "real"),
    ],
    ids=str,
)
def test_random_mixes(kernel_device, vocab, dtype, pattern, masked):
    rng = random.Random(vocab + masked)
    pool, ids = likely_rows(pattern, vocab, dtype, seed=vocab)
    twins = Twins(vocab, kernel_device, max_num_sequences=128)
    for _ in range(40 if vocab < 10_000 else 20):
        twins.add(
            random_params(rng, vocab, ids=ids, max_samples=3),
            rng.choices(ids, k=rng.randint(1, 9)),
            logits_processors=[halve_after_odd_tokens] if rng.random() < 0.15 else None,
        )
    twins.run(pool_model(pool), 6, masks=(lambda rows, step: make_bitmask(rows, vocab, step)) if masked else None)


@pytest.mark.parametrize("vocab", [200_064, 228_000, 262_144], ids=["fits", "little room for edits", "does not fit"])
def test_random_mixes_with_the_shared_memory_of_a_small_gpu(kernel_device, vocab, monkeypatch):
    monkeypatch.setattr("trt_sampler.backends.cuda.SHARED_MEMORY_LIMIT", 99 * 1024)
    rng = random.Random(vocab)
    pool, ids = likely_rows("real", vocab, torch.bfloat16, seed=vocab)
    twins = Twins(vocab, kernel_device, [(1, 0), (64, 280)], max_seq_len=2048)
    for _ in range(10):
        twins.add(random_params(rng, vocab, ids=ids), rng.choices(ids, k=rng.randint(1, 9)))
    twins.add({"top_p": 0.9, "presence_penalty": 1.0}, output_ids=[*ids, *rng.sample(range(vocab), 1500)])
    twins.run(pool_model(pool), 3)


@pytest.mark.parametrize("pattern", ["real", "tied"])
def test_histories_of_many_distinct_tokens(kernel_device, pattern):
    vocab, rng = 50_257, random.Random(0)
    pool = make_logits(pattern, 4, vocab, torch.bfloat16)
    best = pool.float().topk(100).indices.flatten().tolist()
    history = rng.sample(range(vocab), 7000) + rng.choices(best, k=900)
    rng.shuffle(history)
    twins = Twins(vocab, kernel_device, max_seq_len=8192)
    draws = ({}, {"temperature": 1.0}, {"top_k": 50, "top_p": 0.9}, {"top_k": 3000}, {"top_p": 0.9})
    edits = (
        {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "logprobs": 5},
        {"repetition_penalty": 0.5, "presence_penalty": -9.0, "logprobs": 5, "logprobs_mode": "processed"},
        {"no_repeat_ngram_size": 1, "logit_bias": {id_: id_ % 13 for id_ in rng.sample(range(vocab), 1024)}},
    )
    for draw in draws:
        for edit in edits:
            twins.add(draw | edit, history[:1500], output_ids=history[1500:])
    twins.run(pool_model(pool), 2)


def test_word_lists_at_their_limits(kernel_device):
    vocab, rng = 300, random.Random(0)
    twins = Twins(vocab, kernel_device)
    for _ in range(12):
        bad = [[rng.randrange(8), rng.randrange(vocab)] for _ in range(512)]
        stops = [[rng.randrange(20), rng.randrange(vocab)] for _ in range(256)]
        twins.add({"top_k": 40, "bad_token_ids": bad, "stop_token_ids": stops, "min_tokens": 4})
    twins.run(pool_model(make_logits("clustered", 16, vocab) / 2), 12)


@pytest.mark.parametrize("mode", ["raw", "tempered"])
@pytest.mark.parametrize(("vocab", "rows"), [(7, 300), (1000, 60), (50_257, 25), (128_256, 3)])
def test_score_prompt(kernel_device, vocab, rows, mode):
    logits = make_logits("real", rows, vocab, torch.bfloat16)
    logits[1, 3] = torch.nan
    prompt = random.Random(0).choices(range(vocab), k=rows)
    params = SamplingParams(temperature=0.7, prompt_logprobs=5, logprobs_mode=mode)

    def scored(device):
        sampler, request = make_sampler(vocab, device, max_seq_len=512), Request(prompt, params)
        out = sampler.score_prompt(request, logits.to(device))
        ranks = out.ranks[out.errors == 0].tolist()
        return {"logprobs": request.prompt_logprobs, "top": request.prompt_top_logprobs, "ranks": ranks}

    lines = differences(scored("cpu"), scored(kernel_device))
    assert not lines, "\n".join(lines)
