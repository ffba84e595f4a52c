"""What each acceptance rule does with given drafts."""

import math

import pytest
import torch

from tests.backends.twins import build_sampler
from tests.support import add, make_sampler, step
from trt_sampler.backends.reference.noise import Noise

LOSSLESS = ["strict", "rejection", "block"]
EVERYTHING = {
    "logit_bias": {2: 3.0},
    "repetition_penalty": 2.0,
    "presence_penalty": 0.25,
    "frequency_penalty": 0.25,
    "bad_token_ids": [5],
    "temperature": 0.5,
    "min_p": 0.2,
    "top_k": 4,
    "top_p": 0.8,
}


def emitted(sampler, logits, drafts, probs=None, seeds=24, **settings):
    """The distinct outputs of one step over several seeds."""
    requests = [add(sampler, seed=seed, **settings) for seed in range(seeds)]
    for request in requests:
        request.draft_ids = drafts
        request.draft_probs = probs and torch.tensor(probs, device=sampler.device)
    step(sampler, requests, logits * seeds)
    return {tuple(request.outputs[0].token_ids) for request in requests}


@pytest.mark.parametrize(
    ("settings", "row", "expected"),
    [
        ({"top_k": 2, "top_p": 0.7}, [2, 1, 0, -1, -math.inf, -math.inf], [1, 0, 0, 0, 0, 0]),
        (EVERYTHING, [2, 0.75, 0.5, -1, 0.25, 3], [0.3775, 0, 0.6225, 0, 0, 0]),
    ],
    ids=["top_k_first", "everything"],
)
@pytest.mark.parametrize("rule", LOSSLESS)
def test_filters_keep_their_order_at_a_drafted_position(device, rule, settings, row, expected):
    sampler = make_sampler(6, device, max_draft_len=1, acceptance=rule)
    request = add(sampler, logprobs_mode="processed", logprob_token_ids=range(6), **settings)
    request.draft_ids, request.draft_probs = [2], torch.full((1, 6), 1 / 6, device=device)
    step(sampler, [request], [[0, 0, 50, 0, 0, 0], row])
    found = [math.exp(logprob) for logprob in request.outputs[0].named_logprobs[1].values()]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize("rule", LOSSLESS)
def test_a_draft_of_probability_zero_is_rejected(device, monkeypatch, rule, settings):
    monkeypatch.setattr(Noise, "uniform", lambda self: 0.0)  # on the reference, the worst case
    sampler = make_sampler(4, device, max_draft_len=1, acceptance=rule)
    assert emitted(sampler, [[0, 5, 1, -1]] * 2, [2], [[0.25] * 4], **settings) == {(1,)}


@pytest.mark.parametrize("rule", ["auto", "rejection", "block"])
def test_a_draft_that_the_target_likes_more_is_always_accepted(device, rule):
    sampler = make_sampler(3, device, max_draft_len=1, acceptance=rule)
    assert emitted(sampler, [[0, 0, 0], [0, 0, 99]], [1], [[0.4, 0.2, 0.4]], temperature=1.0) == {(1, 2)}


@pytest.mark.parametrize(("rule", "probs"), [("auto", None), ("block", None), ("strict", [[0.4, 0.2, 0.4]])])
def test_without_probabilities_or_by_choice_acceptance_is_strict(device, rule, probs):
    sampler = make_sampler(3, device, max_draft_len=1, acceptance=rule)
    assert emitted(sampler, [[0, 0, 0], [0, 0, 99]], [1], probs, temperature=1.0) == {(0,), (1, 2), (2,)}


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_map_places_the_drafters_probabilities(device, rule):
    """The drafter's columns are ids 3 and 1. The residual holds only id 2, which it lacks, and id 1."""
    sampler = build_sampler(4, device, [3, 1], max_draft_len=1, acceptance=rule)
    logits = [[-math.inf, 0, 0, 0], [99, 0, 0, 0]]
    assert emitted(sampler, logits, [3], [[0.9, 0.1]], seeds=48, temperature=1.0) == {(3, 0), (2,), (1,)}


@pytest.mark.parametrize(
    ("draft", "top_n", "margin", "settings", "accepted"),
    [
        (1, 2, 0.5, {}, True),
        (1, 2, 0.4, {}, False),
        (2, 2, 0.5, {}, False),
        (2, 3, 0.5, {}, True),
        (1, 3, 9.0, {"bad_token_ids": [1]}, False),
        (2, 2, 0.5, {"bad_token_ids": [1]}, True),
        (1, 3, 9.0, {"top_p": 0.1}, False),
        (3, 4, 9.0, {"temperature": 0.1}, True),
    ],
)
def test_relaxed_acceptance_takes_the_best_n_within_a_margin(device, draft, top_n, margin, settings, accepted):
    sampler = make_sampler(4, device, max_draft_len=1, acceptance="relaxed", relaxed_topk=top_n, relaxed_delta=margin)
    found = emitted(sampler, [[2, 1.5, 1.5, -1], [0, 0, 0, 99]], [draft], seeds=4, **settings)
    assert found == {(draft, 3) if accepted else (0,)}
