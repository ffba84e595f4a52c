"""The settings that read a long history: the table of counts, the search for repeats, and the memos."""

import dataclasses
import random

import pytest
import torch

from tests.backends.test_drafts import chain_drafter, tree_drafter
from tests.backends.test_settings import likely_rows
from tests.backends.twins import ONE_BATCH, Twins, pool_model

DRAWS = ({}, {"top_k": 20}, {"top_k": 300, "min_p": 0.01}, {"temperature": 1.0}, {"top_p": 0.9}, {"top_n_sigma": 2.0})
SCORES = {"logprobs": 3, "logprobs_mode": "processed"}


def gentle_penalties(rng, length):
    """Small enough that a token with thousands of occurrences stays likely, so that its exact count shows."""
    return {
        "repetition_penalty": rng.choice([1.0, 1.1, 0.9]),
        "frequency_penalty": rng.choice([2**-9, 2**-9, -(2**-10)]) if length < 5000 else 2**-12,
        "presence_penalty": rng.choice([0.0, 0.3]),
        "prompt_ignore_length": rng.choice([None, None, 0, 5]),
        "penalty_last_n": rng.choice([None, None, 1, 3, length // 2 + 2, length - 1, length + 2]),
    }


def text(rng, vocab, ids, length):
    """A few tokens make up most of it, and their counts lie on both sides of what a byte and an entry hold."""
    weights = [2.0**-at for at in range(len(ids))]
    return [rng.choices(ids, weights)[0] if rng.random() < 0.7 else rng.randrange(vocab) for _ in range(length)]


@pytest.mark.parametrize("drafts", ["none", "chains", "trees"])
@pytest.mark.parametrize(
    ("vocab", "max_seq_len", "length"),
    [(40, 64, 9), (1000, 1500, 1450), (5003, 12_000, 11_000), (66_001, 16_000, 7000), (66_001, 80_000, 70_000)],
    ids=["tiny", "cells", "full cells", "hashed", "long"],
)
def test_the_table_of_counts_follows_the_tokens(kernel_device, vocab, max_seq_len, length, drafts):
    rng, (pool, ids) = random.Random(length), likely_rows("real", vocab, torch.bfloat16, seed=1)
    twins, model = Twins(vocab, kernel_device, max_seq_len=max_seq_len, max_draft_len=4), pool_model(pool)
    history = text(rng, vocab, ids, length)
    for draw in DRAWS * (3 if length < 5000 else 1):
        cut = rng.choice([1, length // 2, length])
        twins.add(draw | gentle_penalties(rng, length) | SCORES, history[:cut], output_ids=history[cut:])
    drafter = {"chains": chain_drafter(rng, model, torch.arange(vocab), 4), "trees": tree_drafter(rng, ids[:4], 4)}
    twins.run(model, 8 if length < 5000 else 3, drafter.get(drafts))


@pytest.mark.parametrize("max_seq_len", [4200, 200_000], ids=["hashed", "cells"])
@pytest.mark.parametrize("count", [255, 2046, 255 + 2046])
def test_a_count_rises_and_falls_past_what_a_place_holds(kernel_device, count, max_seq_len):
    twins, logits = Twins(20_000, kernel_device, ONE_BATCH, max_seq_len=max_seq_len), torch.zeros(1, 20_000)
    settings = {"top_k": 5, "frequency_penalty": 2**-7, "penalty_last_n": count + 4, **SCORES}
    twins.add(settings, [1], output_ids=[7] * (count - 2) + [8])
    for best in [7] * 4 + [9] * 8:
        logits[0, 7], logits[0, best] = 25, 60
        twins.step(logits)
        logits[0, best] = 0


@pytest.mark.parametrize("scale", [1.0, 2.0**-60, 2.0**60], ids=["usual", "tiny", "huge"])
def test_a_penalised_logit_has_the_last_bit_of_a_true_division(kernel_device, scale):
    """A seen token is made to tie with an unseen one. The lower id wins a tie, so one wrong bit changes a token."""
    rng, pairs = random.Random(0), [(1, 2), (2, 1)] * 64
    twins = Twins(40, kernel_device, ONE_BATCH, max_num_sequences=len(pairs), max_seq_len=64)
    logits = torch.zeros(len(pairs), 40)
    for row, (seen, unseen) in zip(logits, pairs, strict=True):
        penalty = torch.tensor(rng.uniform(0.5, 1.9))
        row[seen] = rng.uniform(1, 30) * scale
        row[unseen] = row[seen] / penalty
        twins.add({"temperature": 0, "repetition_penalty": penalty.item()}, [seen])
    twins.step(logits)
    assert {request.outputs[0].token_ids[0] for request in twins.requests} == {1}


def test_new_settings_and_reused_slots_get_new_counts(kernel_device):
    rng, (pool, ids) = random.Random(0), likely_rows("real", 1000, torch.float32, seed=2)
    twins = Twins(1000, kernel_device, ONE_BATCH, max_num_sequences=4, max_seq_len=600)
    for _ in range(3):
        settings = {"top_k": 9, "n": 2, "max_tokens": 6, **SCORES}
        request = twins.add(settings | gentle_penalties(rng, 500), text(rng, 1000, ids, 500))
        twins.run(pool_model(pool), 3)
        params = dataclasses.replace(request.params, **gentle_penalties(rng, 500))
        twins.reference.update_params(request, params)
        twins.lanes[0].sampler.update_params(twins.lanes[0].copies[request], params)
        twins.run(pool_model(pool), 3)
        assert request.finished


def looping_text(rng, ids, length):
    """Runs of copies of short blocks, with now and then one token changed."""
    blocks, tokens = [rng.choices(ids[:3], k=rng.choice([1, 2, 7, 45, 700])) for _ in range(2)], []
    while len(tokens) < length:
        block = rng.choice(blocks)
        tokens += block * rng.randint(1, 1 + rng.choice([30, 3000]) // len(block)) + rng.choices(
            ids, k=rng.randint(0, 1)
        )
    return tokens[:length]


def repeat_settings(rng, ids):
    window = rng.choice([None, None, 50, 4500])
    breakers = rng.choice(
        [None, None, [ids[5]], [ids[6], [ids[0], ids[4]], [ids[1], ids[4]], [ids[0], ids[1], ids[7]]]]
    )
    shortest = rng.choice([1, 1, 20])
    return rng.choice(
        [
            {"no_repeat_ngram_size": rng.choice([1, 2, 6, 7, 8, 140, 1024]), "no_repeat_ngram_window": window},
            {
                "dry_multiplier": 0.01,
                "dry_base": rng.choice([1.0, 1.0007, 1.03, 1.75]),
                "dry_allowed_length": rng.choice([1, 2, 9]),
                "dry_penalty_last_n": window,
                "dry_breaker_ids": breakers,
            },
            {"temperature": 1.0, "watermark_key": 5, "watermark_context": rng.choice([1, 4, 64])},
            {
                "repetition_detection": {
                    "min_pattern_size": shortest,
                    "max_pattern_size": rng.choice([shortest, 100, 5000]),
                    "min_count": rng.choice([2, 5, 200]),
                }
            },
        ]
    )


@pytest.mark.parametrize(("length", "count"), [(40, 60), (900, 60), (10_000, 40)])
def test_repeats_in_looping_text(kernel_device, length, count):
    rng, (pool, ids) = random.Random(length), likely_rows("real", 300, torch.float32, seed=3)
    pool[:, ids[:3]] += 2
    twins = Twins(300, kernel_device, ONE_BATCH, max_seq_len=length + 40, max_draft_len=2)
    for _ in range(count):
        tokens = looping_text(rng, ids, length)
        settings = {"top_k": 12, "logprobs": 12, "logprobs_mode": "processed"} | repeat_settings(rng, ids)
        twins.add(settings, tokens[:3], output_ids=tokens[3:])
    twins.run(pool_model(pool), 3, tree_drafter(rng, ids[:3], 2))


def test_tags_and_resets_far_back(kernel_device):
    rng, (pool, ids) = random.Random(0), likely_rows("real", 300, torch.float32, seed=4)
    others = [token for token in range(300) if token not in ids]
    twins = Twins(300, kernel_device, max_seq_len=6000, max_draft_len=2)
    for _ in range(24):
        tokens, start, end = rng.choices(others, k=5000), ids[:2], ids[2:4]
        for tag in (start, end, start):
            at = rng.randrange(1, 4990)
            tokens[at : at + 2] = tag
        thinking = {"thinking_start_ids": start, "thinking_end_ids": end, "thinking_forced_ids": [ids[5], *end]}
        decay = {"top_p": 0.99, "top_p_decay": 0.9996, "top_p_reset_ids": [ids[3], ids[9]], "return_kept_ids": True}
        budget = {"thinking_token_budget": 4998 - at + rng.randint(0, 4)}
        twins.add(thinking | budget | decay, tokens[:1], output_ids=tokens[1:])
    twins.run(pool_model(pool), 7, tree_drafter(rng, ids[:6], 2))


@pytest.mark.parametrize("odd_one", [None, 0, 5, 40, 700, 1490])
def test_a_long_bad_word_is_compared_to_its_start(kernel_device, odd_one):
    twins, logits = Twins(300, kernel_device, max_seq_len=2100, max_draft_len=2), torch.zeros(3, 300)
    word, logits[:, 1], logits[:, 2] = [1] * 1500, 9, 5
    if odd_one is not None:
        word[odd_one] = 3
    request = twins.add({"top_k": 1, "bad_token_ids": [[4, 5], word]}, [0], output_ids=[1] * 1497)
    request.draft_ids = [1, 1]
    twins.step(logits)
    assert request.outputs[0].token_ids[-3:] == [1, 1, 2 if odd_one is None else 1]


@pytest.mark.parametrize("allowed", [1, 2])
def test_dry_with_more_repeats_than_it_can_note(kernel_device, allowed):
    rng, (pool, ids) = random.Random(0), likely_rows("real", 9000, torch.float32, seed=5)
    followers = [*ids, *rng.choices(range(9000), k=6000)]
    history = [token for follower in followers for token in (rng.choice([1, 2]), 3, 4, follower)]
    twins = Twins(9000, kernel_device, max_seq_len=len(history) + 9)
    dry = {"dry_multiplier": 0.7, "dry_allowed_length": allowed, "logit_bias": {ids[1]: 0.5}}
    twins.add(dry | {"top_k": 12, "logprobs": 12, "logprobs_mode": "processed"}, [*history, 1, 3, 4])
    twins.step(pool[:1])
