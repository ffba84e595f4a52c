"""Penalties that the stream leaves out, with enough draws that every way of widening the search is taken."""

import random

import pytest
import torch

from tests.backends.twins import ONE_BATCH, Twins
from tests.cases import make_logits

VOCAB = 40_000
DRAWS = (
    {"top_p": 0.95},
    {"top_p": 0.6},
    {"top_p": 0.2},
    {"top_p": 0.999},
    {"min_p": 0.02},
    {"top_p": 0.9, "min_p": 0.02},
    {},
    {"top_k": 1},
    {"top_k": 70},
    {"top_p": 0.9, "logprobs": 2},
)


def model_like(rows, dtype):
    """Normal logits, whose tail holds much of the mass. In every other row the best tokens have the lowest ids."""
    logits = 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))
    logits[::2] = logits[::2].sort(descending=True).values
    return logits.to(dtype)


def add_penalised(twins, rng, row, draw):
    """The history covers a few of the row's best tokens, or so many that its raw logits say little."""
    ranked = row.argsort(descending=True, stable=True).tolist()
    best = rng.choice([3, 60, 900, 6000])
    history = rng.sample(ranked[:best], best * rng.choice([2, 3]) // 3) + rng.choices(ranked, k=50)
    penalties = {"presence_penalty": rng.choice([0.3, 2.0, 9.0, 1e30]), "repetition_penalty": rng.choice([1.0, 1.3])}
    twins.add({"temperature": rng.choice([0.02, 0.7, 1.0, 1.4])} | penalties | draw, [0], output_ids=history)


@pytest.mark.parametrize(
    ("dtype", "max_seq_len"), [(torch.bfloat16, 6100), (torch.float32, 20_000)], ids=["hashed", "cells"]
)
def test_draws_under_penalties_that_move_the_head(kernel_device, dtype, max_seq_len):
    rng, logits = random.Random(0), model_like(60, dtype)
    twins = Twins(VOCAB, kernel_device, ONE_BATCH, max_seq_len=max_seq_len)
    for at, row in enumerate(logits):
        add_penalised(twins, rng, row, DRAWS[at // 2 % len(DRAWS)])
    for _ in range(6):
        twins.step(logits)


@pytest.mark.parametrize("pattern", ["flat", "tied", "narrow", "mostly_banned", "one_allowed", "negative"])
def test_draws_from_rows_that_have_no_head(kernel_device, pattern):
    rng, logits = random.Random(1), make_logits(pattern, len(DRAWS), VOCAB, torch.bfloat16)
    twins = Twins(VOCAB, kernel_device, max_seq_len=6100)
    for row, draw in zip(logits, DRAWS, strict=True):
        add_penalised(twins, rng, row, draw)
    twins.step(logits)


def test_a_forced_end_of_thinking_replaces_the_penalised_row(kernel_device):
    twins, logits = Twins(VOCAB, kernel_device), model_like(1, torch.bfloat16)
    thinking = {"thinking_token_budget": 1, "thinking_start_ids": [7], "thinking_end_ids": [9000]}
    request = twins.add({"top_p": 0.9, "presence_penalty": 1.0} | thinking, [7])
    for _ in range(3):
        twins.step(logits)
    assert request.outputs[0].token_ids[1] == 9000
