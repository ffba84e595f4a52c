"""Each setting beside transformers' own processor, and the draws beside the probabilities that those give."""

import pytest
import torch

from tests.sampler.helpers import assert_probs, count_draws, final_probs, random_logits
from tests.statistics import assert_follows

hf = pytest.importorskip("transformers.generation.logits_process")

VOCAB = 100
PROMPT, OUTPUT = [5, 9, 5, 70, 33, 9, 41], [5, 70, 12, 12, 9, 5]
FILTERS = [
    {"temperature": 0.7},
    {"temperature": 2.5},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"top_k": 12, "top_p": 0.8},
    {"temperature": 1.5, "top_k": 40, "min_p": 0.1},
    {"temperature": 1.5, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 1.3, "top_k": 15, "top_p": 0.85, "min_p": 0.03},
]
EDITS = {
    "repetition": ({"repetition_penalty": 1.7}, lambda: hf.RepetitionPenaltyLogitsProcessor(1.7)),
    "repetition below 1": ({"repetition_penalty": 0.6}, lambda: hf.RepetitionPenaltyLogitsProcessor(0.6)),
    "prompt_ignore_length": (
        {"repetition_penalty": 1.7, "prompt_ignore_length": 5},
        lambda: hf.RepetitionPenaltyLogitsProcessor(1.7, prompt_ignore_length=5),
    ),
    "logit_bias": (
        {"logit_bias": {3: 2.5, 99: -4.0}},
        lambda: hf.SequenceBiasLogitsProcessor({(3,): 2.5, (99,): -4.0}),
    ),
    "bad words": (
        {"bad_token_ids": [[8], [5, 20], [9, 5, 21], [12, 5, 22], [41, *OUTPUT, 23]]},
        lambda: hf.NoBadWordsLogitsProcessor([[8], [5, 20], [9, 5, 21], [12, 5, 22], [41, *OUTPUT, 23]]),
    ),
    "1-gram": ({"no_repeat_ngram_size": 1}, lambda: hf.NoRepeatNGramLogitsProcessor(1)),
    "2-gram": ({"no_repeat_ngram_size": 2}, lambda: hf.NoRepeatNGramLogitsProcessor(2)),
    "3-gram": ({"no_repeat_ngram_size": 3}, lambda: hf.NoRepeatNGramLogitsProcessor(3)),
    "n-gram past the history": ({"no_repeat_ngram_size": 500}, lambda: hf.NoRepeatNGramLogitsProcessor(500)),
    "allowed ids": (
        {"allowed_token_ids": [0, 31, 32, 99]},
        lambda: hf.PrefixConstrainedLogitsProcessor(lambda batch, ids: [0, 31, 32, 99], num_beams=1),
    ),
    "min_tokens not reached": (
        {"min_tokens": 7, "end_id": [2, 64]},
        lambda: hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 7, [2, 64]),
    ),
    "min_tokens reached": (
        {"min_tokens": 6, "end_id": [2, 64]},
        lambda: hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 6, [2, 64]),
    ),
}


def warpers(params):
    """In this sampler's order: `generate` would put min-p last."""
    kinds = {
        "temperature": hf.TemperatureLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
    }
    return [kind(params[name]) for name, kind in kinds.items() if name in params]


def probs_under(processors, row, history=(0,)):
    return hf.LogitsProcessorList(processors)(torch.tensor([history]), row[None].double())[0].softmax(0)


@pytest.mark.parametrize("params", FILTERS, ids=str)
@pytest.mark.parametrize("vocab_size", [VOCAB, 2000])
def test_filters_agree(device, vocab_size, params):
    row = random_logits(vocab_size)
    assert_probs(final_probs(device, row, **params), probs_under(warpers(params), row), 1e-5)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("filters", [{}, {"temperature": 1.4, "top_k": 60, "top_p": 0.95}], ids=["alone", "filtered"])
def test_penalties_bias_and_bans_agree(device, name, filters):
    params, processor = EDITS[name]
    row = random_logits(VOCAB, scale=1)
    expected = probs_under([processor(), *warpers(filters)], row, PROMPT + OUTPUT)
    assert_probs(final_probs(device, row, PROMPT, OUTPUT, **params, **filters), expected, 1e-5)


@pytest.mark.parametrize("params", FILTERS, ids=str)
def test_draws_follow_the_filters(device, backend, params):
    row = random_logits(VOCAB)
    samples, steps = (50, 24) if device == "cpu" else (1000, 100)
    assert_follows(count_draws(device, backend, row, samples, steps, **params), probs_under(warpers(params), row))


@pytest.mark.gpu
@pytest.mark.parametrize("params", [*FILTERS, {"temperature": 2.0, "top_k": 3000}], ids=str)
def test_draws_follow_the_filters_over_a_real_vocabulary(backend, params):
    row = random_logits(50257, scale=3, seed=3)  # no prefix's mass is within fp32 rounding of a top_p
    counts = count_draws("cuda", backend, row, 500, 100, **params)
    assert_follows(counts, probs_under(warpers(params), row))


def test_draws_follow_bias_penalties_bans_and_filters_together(device):
    row, history = random_logits(VOCAB, scale=1), PROMPT + OUTPUT
    edits = [EDITS[name] for name in ("logit_bias", "repetition", "bad words", "2-gram")]
    filters = {"temperature": 0.8, "top_k": 30, "top_p": 0.9}
    params = {name: value for settings, _ in edits for name, value in settings.items()}
    expected = probs_under([*(processor() for _, processor in edits), *warpers(filters)], row, history)
    samples = 1000 if device == "cpu" else 20_000
    assert_follows(count_draws(device, "auto", row, samples, 1, history, **params, **filters), expected)
