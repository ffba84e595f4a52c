"""`explain` on fixed logits, and its command."""

import json
import math

import pytest
import torch

from tests.executor import models
from tests.executor.models import PROMPTS
from tests.support import add, make_sampler, step
from trt_sampler import SamplingParams
from trt_sampler.explain import explain

LOGITS = torch.tensor([5.0, 4.8, 4.6, 4.4, 4.2, 4.0, 3.9, 3.8, 3.7, -2.0])


def removers(explanation):
    return [explanation.removed_by(token) for token in sorted(explanation.token_ids)]


def test_each_token_names_the_first_step_that_removes_it():
    params = SamplingParams(
        bad_token_ids=[[9, 0]],
        no_repeat_ngram_size=2,
        allowed_token_ids=[0, 1, *range(3, 10)],
        min_tokens=4,
        end_id=3,
        min_p=0.1,
        top_k=3,
        top_p=0.6,
    )
    explanation = explain(LOGITS, [9, 1, 9], params, bitmasks={"grammar": torch.tensor([~(1 << 4)]).int()})
    bans = ["bad_token_ids", "no_repeat_ngram_size", "allowed_token_ids", "min_tokens", "grammar"]
    assert removers(explanation) == [*bans, None, None, "top_p", "top_k", "min_p"]
    assert [stage.num_kept for stage in explanation.stages] == [10, 9, 8, 7, 6, 5, 4, 3, 2]


@pytest.mark.parametrize("seed", range(4))
def test_the_last_stage_and_the_draw_are_the_samplers(seed):
    settings = {
        "temperature": 0.5,
        "min_p": 0.2,
        "top_k": 4,
        "top_p": 0.8,
        "logit_bias": {2: 3.0},
        "seed": seed,
    }
    settings |= {
        "repetition_penalty": 2,
        "presence_penalty": 0.25,
        "frequency_penalty": 0.25,
        "bad_token_ids": [5],
    }
    logits = torch.tensor([2, 0.75, 0.5, -1, 0.25, 3])
    explanation = explain(logits, [0], SamplingParams(**settings), output_ids=[2])
    final = [math.exp(explanation.stages[-1].logprobs[token]) for token in range(6)]
    assert final == pytest.approx([0.3775, 0, 0.6225, 0, 0, 0], abs=1e-4)
    sampler = make_sampler(6)
    request = add(sampler, [0], **settings)
    step(sampler, [request], [[-99, -99, 0, -99, -99, -99]])
    step(sampler, [request], logits[None])
    assert request.outputs[0].token_ids == [2, explanation.drawn]


@pytest.mark.parametrize(
    ("settings", "remover"), [({}, "greedy"), ({"temperature": 0}, "temperature"), ({"top_k": 1}, "top_k")]
)
def test_greedy_removes_all_but_the_best(settings, remover):
    explanation = explain(LOGITS, [0], SamplingParams(**settings), top=3)
    assert (removers(explanation), explanation.drawn, explanation.seed) == ([None, remover, remover], 0, None)


def test_a_token_that_the_settings_lift_is_shown_too():
    explanation = explain(LOGITS, [0], SamplingParams(logit_bias={9: 20}), top=2)
    assert (explanation.token_ids, explanation.drawn) == ([0, 1, 9], 9)


def test_the_largest_top_is_served_even_where_the_settings_bring_as_many_others():
    bias = dict.fromkeys(range(1024, 2048), 100.0)
    explanation = explain(-torch.arange(3000.0) / 100, [0], SamplingParams(temperature=1, logit_bias=bias), top=1024)
    assert explanation.token_ids == list(range(2048))


def test_the_later_filters_and_dry_each_have_a_step():
    filters = {"top_n_sigma": 2, "typical_p": 0.8, "epsilon_cutoff": 0.105, "xtc_probability": 1, "xtc_threshold": 0.2}
    logits = torch.tensor([0.3, 0.25, 0.2, 0.12, 0.08, 0.04, 1e-6, 0.9]).log()
    params = SamplingParams(dry_multiplier=math.log(90), dry_allowed_length=1, **filters)
    explanation = explain(logits, [0, 7, 0], params)
    assert [stage.name for stage in explanation.stages] == ["model", "dry_multiplier", *list(filters)[:-1]]
    assert math.exp(explanation.stages[1].logprobs[7]) == pytest.approx(0.01, abs=1e-5)
    dropped = ["xtc_probability", "xtc_probability", None, None, "typical_p", "typical_p", "top_n_sigma", "typical_p"]
    assert removers(explanation) == dropped


@pytest.mark.parametrize(
    "forcing",
    [{"forced_token_ids": [2]}, {"thinking_token_budget": 0, "thinking_start_ids": [0], "thinking_end_ids": [2]}],
    ids=["list", "budget"],
)
def test_a_forced_token_is_not_called_removed_by_the_ban_that_it_beats(forcing):
    explanation = explain(LOGITS, [0], SamplingParams(bad_token_ids=[1, 2], **forcing), top=3)
    assert (removers(explanation), explanation.drawn) == ([next(iter(forcing)), "bad_token_ids", None], 2)


def test_a_loop_that_ends_a_thinking_block_is_explained_by_the_budgets_step():
    thinking = {"thinking_token_budget": 99, "thinking_start_ids": [0], "thinking_end_ids": [2]}
    params = SamplingParams(repetition_detection={"max_pattern_size": 1, "min_count": 2}, **thinking)
    explanation = explain(LOGITS, [0], params, output_ids=[5, 5])
    assert (explanation.removed_by(0), explanation.drawn) == ("thinking_token_budget", 2)


def test_the_explained_draw_is_the_marked_one():
    def drawn(**settings):
        choices = [SamplingParams(temperature=1, seed=seed, **settings) for seed in range(5)]
        return {explain(LOGITS, [0], params, output_ids=[0] * 60 + [1, 2, 3, 4]).drawn for params in choices}

    assert len(drawn()) > len(drawn(watermark_key=1))


def test_the_step_that_leaves_nothing_is_named():
    explanation = explain(LOGITS, [0], SamplingParams(bad_token_ids=[0], allowed_token_ids=[0]), top=2)
    assert removers(explanation) == ["bad_token_ids", "allowed_token_ids"]
    assert explanation.drawn is None
    assert "nothing is left" in explanation.error


@pytest.mark.model
def test_the_command_prints_a_column_for_each_step(command):
    status, out, _ = command("explain", PROMPTS[0], "--top-k", 2, "--bad", " the", "--seed", 1, "--top", 5)
    header, best, *others, left, seed = out.splitlines()
    assert (status, header.split()) == (0, ["token", "id", "model", "bad", "top_k", "result"])
    assert best.startswith("' the'")
    assert best.endswith("removed by bad")
    assert sorted(line.split()[-1] for line in others) == ["drawn", "kept", "top_k", "top_k"]
    assert (left.split()[-1], seed) == ("2", "seed 1")


@pytest.mark.parametrize(("min_tokens", "remover"), [(1, None), (2, "min_tokens"), (10**8, "min_tokens")])
def test_any_min_tokens_is_explained(min_tokens, remover):
    params = SamplingParams(temperature=1, end_id=0, min_tokens=min_tokens)
    assert explain(torch.zeros(2), [1], params, output_ids=[1]).removed_by(0) == remover


@pytest.mark.model
def test_the_command_draws_no_id_that_the_tokenizer_lacks(command):
    known = len(models.tokenizer())
    status, out, _ = command("explain", PROMPTS[0], "--logit-bias", json.dumps({known: 50}))
    assert (status, out.splitlines()[-1].split()[2]) == (0, str(known))
    assert "(unused)" not in out
