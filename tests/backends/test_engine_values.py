"""What the features make of values that only an engine's tensors can hold."""

import math

import pytest
import torch

from tests.sampler.helpers import final_probs
from tests.toy_engine import Entry, run
from trt_sampler import SamplingParams
from trt_sampler.engine import EngineSampler

ROW = [4.0, 3.0, 2.0, 1.0, 0.0]


def ints(*rows):
    return torch.tensor(rows, dtype=torch.int32)


def outcome(device, params=None, output=(), row=ROW, **options):
    """The token of a greedy entry, and how many rows failed."""
    sampler = EngineSampler(vocab_size=len(row), max_slots=1, max_seq_len=64, device=device)
    out = run(sampler, [Entry(SamplingParams(**params or {}), [0], list(output))], [row], **options)
    return int(out.tokens.flatten()[0]), sum(sampler.failures.values())


@pytest.mark.parametrize("params", [{}, {"temperature": 1.0}, {"top_k": 3, "top_p": 0.5, "temperature": 0.01}], ids=str)
def test_an_infinite_bias_forces_its_token(device, params):
    state = {"bias_ids": ints([3]), "biases": torch.tensor([[math.inf]]), "num_biases": ints(1)}
    assert outcome(device, params, state=state) == (3, 0)
    processed = {"processed_logits": torch.tensor([[4.0, 3, math.inf, 1, 0]]), "processed_rows": ints(0)}
    assert outcome(device, params, **processed) == (2, 0)


def test_an_infinite_embedding_bias_forces_its_token(device):
    probs = final_probs(device, ROW, embedding_bias=torch.tensor([0, math.inf, 0, 0, math.inf]))
    assert probs.tolist() == pytest.approx([0, 0.5, 0, 0, 0.5])


def test_an_infinite_logit_is_still_an_error(device):
    assert outcome(device, row=[4.0, math.inf, 0.0])[1] == 1


@pytest.mark.parametrize(
    ("offsets", "first", "token"),
    [
        pytest.param([0, 1, 2], 0, 2, id="two words"),
        pytest.param([0, 1, 1 << 30], 0, 1, id="past the tokens"),
        pytest.param([-(1 << 30), 0, 1], 0, 1, id="before the tokens"),
        pytest.param([2, 0, 1], 0, 1, id="backwards"),
        pytest.param([0, 1, 6], -(1 << 30), 1, id="longer than the history"),
    ],
)
def test_a_bad_word_that_lies_outside_its_tensors_is_passed_over(device, offsets, first, token):
    state = {"bad_tokens": ints([0, 1, 0, 0, 0, 1]), "bad_offsets": ints(offsets), "num_bad_words": ints(2)}
    assert outcome(device, state=state | {"bad_words_from": ints(first)}) == (token, 0)


@pytest.mark.parametrize("stray", [-1, -4, 5, 1 << 30])
@pytest.mark.parametrize(
    "params",
    [
        {"presence_penalty": 9.0, "prompt_ignore_length": 0},
        {"no_repeat_ngram_size": 1},
        {"dry_multiplier": 9.0, "dry_allowed_length": 1, "dry_breaker_ids": [4]},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_token_outside_the_vocabulary_changes_no_logit(device, params, stray):
    """Each setting takes token 0 out, which has followed the latest token before."""
    tokens = ints([2, stray, 2, 0, stray, 2])
    assert outcome(device, params, output=[0] * 5, state={"tokens": tokens}) == (1, 0)
