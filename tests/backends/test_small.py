"""A tour of every path in few launches, for compute-sanitizer."""

import random

import pytest
import torch

from tests.backends.test_beams import BEAMS, exact_rows
from tests.backends.test_cutoff import FILTERS, KEPT, ROWS
from tests.backends.test_drafts import chain_drafter, check_worker, tree_drafter
from tests.backends.test_draw import PROCESSED
from tests.backends.test_engine import check_step, entries_with_extras
from tests.backends.test_filtered import SETTINGS, check_all_shapes
from tests.backends.test_history import SCORES, looping_text, text
from tests.backends.test_lazy import DRAWS as LAZY_DRAWS
from tests.backends.test_lazy import add_penalised, model_like
from tests.backends.test_narrow import check_probs
from tests.backends.test_proposals import check_engine
from tests.backends.test_settings import halve_after_odd_tokens, likely_rows
from tests.backends.test_shards import check_shards
from tests.backends.twins import ONE_BATCH, SPLIT_VOCAB, Twins, pool_model
from tests.cases import make_bitmask, make_logits
from tests.ops.test_guard import check_normalize, check_scale_and_mask, hostile_logits
from tests.support import make_sampler
from tests.toy_engine import random_entry
from trt_sampler import Request, SamplingParams
from trt_sampler.layout import Ties

VOCAB = 4099
DRAWS = [
    {},
    {"temperature": 1.0},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 3000},
    {"top_p": 0.9, "min_p": 1e-4},
]


@pytest.fixture(autouse=True)
def _own_kernels_only(mocker):
    """FlashInfer's kernels are not under test here, and racecheck does not survive its warm-up."""
    mocker.patch("trt_sampler.sampling_utils.warm_up_flashinfer", return_value=False)


@pytest.fixture(autouse=True, params=["shared memory", "workspace"])
def _place_of_the_tables(request, monkeypatch):
    """With the least shared memory, the tables and the edits of any vocabulary lie in the workspace."""
    if request.param == "workspace":
        monkeypatch.setattr("trt_sampler.backends.cuda.SHARED_MEMORY_LIMIT", 1)


@pytest.mark.parametrize(
    ("pattern", "dtype", "extra_rows"),
    [("real", torch.bfloat16, 0), ("tied", torch.float32, 0), ("narrow", torch.float16, 140)],
    ids=str,
)
def test_draws_and_scores(kernel_device, pattern, dtype, extra_rows):
    twins = Twins(VOCAB, kernel_device, [(8, extra_rows)])
    for settings in [*DRAWS, DRAWS[2] | {"logprobs": 5}, DRAWS[4] | PROCESSED, {}]:
        twins.add(settings)
    logits = make_logits(pattern, 8, VOCAB, dtype)
    logits[7, 9] = torch.nan
    twins.step(logits)


def test_wide_ties(kernel_device):
    twins = Twins(20_000, kernel_device, ONE_BATCH)
    for settings in ({"top_p": 0.5, "n": 3}, {"top_k": 300}):
        twins.add(settings)
    twins.step(make_logits("tied", 4, 20_000) / 7)


@pytest.mark.parametrize("kind", ["normal", "two levels"])
def test_wide_kept_sets(kernel_device, kind):
    twins = Twins(70_000, kernel_device, ONE_BATCH)
    for filters in FILTERS[1::2]:
        twins.add(filters | KEPT)
    twins.step(ROWS[kind](torch.randn(5, 70_000, generator=torch.Generator().manual_seed(0))).bfloat16())


def test_lazy_penalties(kernel_device):
    rng, logits = random.Random(0), model_like(len(LAZY_DRAWS), torch.bfloat16)
    twins = Twins(logits.shape[1], kernel_device, ONE_BATCH, max_seq_len=6100)
    for row, draw in zip(logits, LAZY_DRAWS, strict=True):
        add_penalised(twins, rng, row, draw)
    for _ in range(2):
        twins.step(logits)


def test_edits(kernel_device):
    pool, ids = likely_rows("real", VOCAB, torch.bfloat16, seed=0)
    edits = [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {ids[0]: 2.0}},
        {"embedding_bias": torch.linspace(0, 1, VOCAB), "allowed_token_ids": range(0, VOCAB, 3)},
        {"no_repeat_ngram_size": 2, "bad_token_ids": [ids[:2]], "top_p_decay": 0.9, "logprobs": 2},
        {"presence_penalty": 0.5, "prompt_ignore_length": 0, "stop_token_ids": ids, "min_tokens": 1},
        {"logprob_token_ids": ids, "logprobs_mode": "tempered", "return_entropy": True},
    ]
    twins = Twins(VOCAB, kernel_device, ONE_BATCH)
    for draw, edit in zip(DRAWS, edits, strict=True):
        twins.add(draw | edit, ids * 2, logits_processors=None if draw else [halve_after_odd_tokens])
    twins.run(pool_model(pool), 2, masks=lambda rows, step: make_bitmask(rows, VOCAB) if step else None)


@pytest.mark.parametrize("vocab", [SPLIT_VOCAB, 2**20], ids=["split_rows", "tables_in_global_memory"])
def test_long_rows_and_histories(kernel_device, vocab):
    twins = Twins(vocab, kernel_device, ONE_BATCH, max_seq_len=8192)
    twins.add({"temperature": 1.0})
    twins.add(DRAWS[2] | {"repetition_penalty": 1.3, "logprobs": 2}, range(0, 60_000, 12))
    twins.step(make_logits("real", 2, vocab, torch.bfloat16))


@pytest.mark.parametrize("max_seq_len", [4300, 80_000], ids=["hashed", "cells"])
def test_tables_of_counts(kernel_device, max_seq_len):
    rng, (pool, ids) = random.Random(0), likely_rows("real", 20_000, torch.bfloat16, seed=0)
    twins = Twins(20_000, kernel_device, ONE_BATCH, max_num_sequences=4, max_seq_len=max_seq_len)
    for draw in ({"top_k": 50}, {"top_k": 5, "presence_penalty": 30.0}, {"top_p": 0.9, "penalty_last_n": 4150}):
        twins.add({"repetition_penalty": 1.1, "frequency_penalty": 2**-9} | draw, text(rng, 20_000, ids, 4200))
    twins.run(pool_model(pool), 2)


def test_searches_of_the_history(kernel_device):
    rng, (pool, ids) = random.Random(0), likely_rows("real", 300, torch.float32, seed=3)
    twins, tokens = Twins(300, kernel_device, ONE_BATCH, max_seq_len=1000), looping_text(rng, ids, 900)
    thinking = {"thinking_start_ids": tokens[5:7], "thinking_end_ids": [ids[8], ids[9]], "thinking_token_budget": 1}
    for settings in (
        {"dry_multiplier": 0.01, "dry_base": 1.03, "dry_breaker_ids": [ids[6], [ids[0], ids[4]]]},
        {"no_repeat_ngram_size": 7, "no_repeat_ngram_window": 500},
        {"bad_token_ids": [[*tokens[-200:], ids[0]]]},
        {"repetition_detection": {"min_pattern_size": 1, "max_pattern_size": 100, "min_count": 2}},
        {"watermark_key": 5, "top_p_decay": 0.999, "top_p_reset_ids": [ids[3]]},
        thinking,
    ):
        twins.add({"top_k": 12} | settings, tokens[:3], output_ids=tokens[3:])
    twins.add({"forced_token_ids": [ids[4]]})
    twins.run(pool_model(pool), 2)


def test_later_filters(kernel_device):
    twins, xtc = Twins(VOCAB, kernel_device, ONE_BATCH), {"xtc_probability": 1.0, "xtc_threshold": 0.003}
    for settings in (
        {"top_n_sigma": 2.0, "temperature_last": True, "temperature": 0.7},
        {"typical_p": 0.9},
        {"typical_p": 0.9, "top_k": 50} | xtc,
        {"eta_cutoff": 2e-3, "epsilon_cutoff": 1e-6} | SCORES,
        {"temperature": 30.0, "typical_p": 0.9},
        xtc,
    ):
        twins.add(settings)
    twins.step(make_logits("real", 6, VOCAB, torch.bfloat16))


def test_rows_that_are_written_out(kernel_device):
    check_all_shapes(
        kernel_device, make_logits("real", len(SETTINGS), VOCAB, torch.bfloat16), Ties.KEPT, [len(SETTINGS)]
    )
    check_probs(kernel_device, VOCAB, "shuffled", torch.bfloat16, [len(SETTINGS) + 1])


@pytest.mark.parametrize("width", [1001, 50_257], ids=["one_block", "cluster"])
def test_guards(kernel_device, width):
    if kernel_device == "cpu":
        pytest.skip("the guards have no reference")
    logits = hostile_logits(width, kernel_device, torch.bfloat16)
    check_normalize(logits.abs())
    check_scale_and_mask(logits)


@pytest.mark.parametrize("rule", ["strict", "rejection", "block", "relaxed"])
def test_drafts(kernel_device, rule):
    rng, (pool, ids) = random.Random(1), likely_rows("real", VOCAB, torch.bfloat16, seed=0)
    twins, model = Twins(VOCAB, kernel_device, ONE_BATCH, max_draft_len=2, acceptance=rule), pool_model(pool)
    for draw in DRAWS:
        twins.add(draw | {"frequency_penalty": 0.3, "logprobs": 1})
    chains = chain_drafter(rng, model, torch.arange(VOCAB), 2)
    twins.run(model, 1, tree_drafter(rng, ids, 2) if rule == "strict" else chains)


@pytest.mark.parametrize("rule", ["strict", "block"])
def test_worker(kernel_device, rule):
    check_worker(kernel_device, 1000, torch.bfloat16, rule, 1, mapped=True)


@pytest.mark.parametrize(("vocab", "mapped"), [(VOCAB, True), (SPLIT_VOCAB, False)])
def test_proposals(kernel_device, vocab, mapped):
    check_engine(kernel_device, vocab, torch.bfloat16, 6 if mapped else 2, mapped, steps=2)


def test_beams(kernel_device):
    twins = Twins(VOCAB, kernel_device, ONE_BATCH, max_beam_width=4)
    twins.add(BEAMS | {"n": 4, "end_id": 37, "repetition_penalty": 2.0, "beam_width_array": [2, 4], "logprobs": 1})
    twins.run(pool_model(exact_rows("real", VOCAB)), 3)


def test_shards(kernel_device):
    check_shards(kernel_device, (0, 333, 1000), torch.bfloat16, "real", 3, drafts=0)


@pytest.mark.parametrize(("acceptance", "mode"), [("rejection", "raw"), ("block", "processed")])
def test_engine(kernel_device, acceptance, mode):
    rng, (pool, ids) = random.Random(2), likely_rows("real", VOCAB, torch.bfloat16, seed=0)
    entries = [random_entry(rng, VOCAB, ids, max_drafts=1) for _ in range(10)]
    logits = pool[torch.arange(sum(1 + len(entry.drafts) for entry in entries)) % len(pool)]
    config = {"max_drafts": 1, "acceptance": acceptance, "logprobs_mode": mode, "draft_logits": pool[:10, None]}
    check_step(
        kernel_device, VOCAB, entries, logits, sizes=(10,), options={"logprobs": 8, "max_kept_ids": 60}, **config
    )


def test_an_engines_extra_settings(kernel_device):
    rng, (pool, ids) = random.Random(3), likely_rows("real", VOCAB, torch.bfloat16, seed=0)
    entries = entries_with_extras(rng, 10, VOCAB, ids)
    check_step(kernel_device, VOCAB, entries, pool[torch.arange(10) % len(pool)], sizes=(10,), max_seq_len=64)


def test_min_tokens_yields(kernel_device):
    twins = Twins(VOCAB, kernel_device, ONE_BATCH)
    request = twins.add({"top_p": 0.9, "allowed_token_ids": [7], "end_id": 7, "min_tokens": 3})
    twins.step(make_logits("real", 1, VOCAB, torch.bfloat16))
    assert request.outputs[0].token_ids == [7]


def test_score_prompt(kernel_device):
    logits, request = make_logits("real", 2, VOCAB), Request([1, 2, 3], SamplingParams(prompt_logprobs=2))
    make_sampler(VOCAB, kernel_device).score_prompt(request, logits.to(kernel_device))
    assert request.prompt_logprobs[1:] == pytest.approx(logits.log_softmax(1)[[0, 1], [2, 3]].tolist(), abs=1e-4)
