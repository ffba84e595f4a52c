"""However an engine schedules them, requests whose settings read their history give the results of plain decoding.

The vocabulary is tiny, so that loops, repeats and thinking tags occur by chance.
"""

import pickle
import random
from dataclasses import replace
from functools import cache

import pytest

from tests.backends.twins import differences, settings_of, summary
from tests.cases import random_params
from tests.integrations.sharding import sharded
from tests.speculative.test_strict import VOCAB, bushy, oracle
from tests.support import decode, make_sampler, toy_model
from trt_sampler import FinishReason, Request

MODEL = toy_model(VOCAB)
SIZE = 24
LIMITS = {"max_draft_len": 6, "max_steps_in_flight": 3}
pytestmark = pytest.mark.parametrize("seed", range(2))


def dense_mix(rng):
    """A random mix that runs long, and that has each setting that reads the history far more often."""
    ids = rng.sample(range(VOCAB), 5)
    end = ids[1 : rng.randint(2, 3)]
    options = [
        {"forced_token_ids": rng.choices(ids, k=3)},
        {
            "thinking_token_budget": rng.choice([0, 2, 20]),
            "thinking_start_ids": ids[:1],
            "thinking_end_ids": end,
            "thinking_forced_ids": rng.choice([None, [*ids[3:], *end]]),
        },
        {"repetition_detection": {"max_pattern_size": 3, "min_pattern_size": rng.randint(1, 2), "min_count": 2}},
        {"dry_multiplier": 2.0, "dry_allowed_length": 1, "dry_breaker_ids": [ids[4], ids[2:4]]},
        {"watermark_key": rng.getrandbits(64), "watermark_context": rng.randint(1, 2), "temperature": 1.5},
        {"presence_penalty": rng.choice([-2.0, 2.0]), "penalty_last_n": 2},
        {"xtc_probability": 0.5},
    ]
    fixed = {name: value for option in options if rng.random() < 0.5 for name, value in option.items()}
    ends = {"end_id": None, "stop_token_ids": None, "prompt_logprobs": None}
    return rng.choices(ids, k=4), random_params(rng, VOCAB, ids=ids, max_tokens=14, **ends, **fixed)


def start(sampler, seed):
    rng = random.Random(seed)
    requests = [Request(*dense_mix(rng)) for _ in range(SIZE)]
    for request in requests:
        sampler.add_request(request)
    return requests


@cache
def plain(seed):
    sampler = make_sampler(VOCAB)
    return decode(sampler, start(sampler, seed), MODEL)


def assert_plain(requests, seed):
    for expected, found in zip(plain(seed), requests, strict=True):
        lines = differences(summary(expected), summary(found))
        assert not lines, "\n".join([settings_of(expected.params), *lines])


def launch(sampler, requests):
    prefixes = [prefix for request in requests for prefix in request.row_prefixes()]
    return sampler.sample_async(requests, MODEL(prefixes).to(sampler.device))


@pytest.mark.parametrize(
    "without",
    [
        ["forced_token_ids"],
        ["thinking_token_budget", "thinking_start_ids", "thinking_end_ids", "thinking_forced_ids", "thinking_exit_ids"],
        ["repetition_detection"],
        ["dry_multiplier"],
        ["watermark_key"],
    ],
    ids=lambda names: names[0],
)
def test_each_setting_changes_some_of_these_outputs(seed, without):
    sampler = make_sampler(VOCAB)

    def is_changed(request):
        other = Request(request.prompt_ids, replace(request.params, **dict.fromkeys(without)))
        sampler.add_request(other)
        return decode(sampler, [other], MODEL)[0].outputs[0].token_ids != request.outputs[0].token_ids

    assert any(is_changed(request) for request in plain(seed) if getattr(request.params, without[0]) is not None)
    assert {FinishReason.REPETITION, FinishReason.LENGTH} <= {each.outputs[0].finish_reason for each in plain(seed)}


@pytest.mark.parametrize(("make_drafter", "slip"), [(oracle, 0.2), (bushy, 0.0)], ids=["chains", "trees"])
def test_strict_speculation(device, seed, make_drafter, slip):
    sampler = make_sampler(VOCAB, device, **LIMITS)
    requests = start(sampler, seed)
    truth = {request: twin.outputs[0].token_ids for request, twin in zip(requests, plain(seed), strict=True)}
    assert_plain(decode(sampler, requests, MODEL, make_drafter(random.Random(seed), truth, slip)), seed)


def test_overlap_with_settings_that_are_encoded_again(device, seed):
    rng, sampler = random.Random(seed), make_sampler(VOCAB, device, **LIMITS)
    requests, states = start(sampler, seed), []
    while running := [request for request in requests if not request.finished]:
        for request in running:
            if rng.random() < 0.2:
                sampler.update_params(request, request.params)
        states.append(launch(sampler, running))
        if len(states) == LIMITS["max_steps_in_flight"]:
            sampler.update_requests(states.pop(0))
    sampler.drain()
    assert_plain(requests, seed)


def test_preemption_and_pickling_with_a_step_in_flight(device, seed):
    rng, sampler = random.Random(seed), make_sampler(VOCAB, device)
    requests = start(sampler, seed)
    while running := [request for request in requests if not request.finished]:
        state = launch(sampler, running)
        for request in running:
            if rng.random() < 0.25:
                sampler.preempt(request)
                requests[requests.index(request)] = moved = pickle.loads(pickle.dumps(request))
                sampler.add_request(moved)
        sampler.update_requests(state)
    assert_plain(requests, seed)


def test_vocabulary_shards_with_drafts(device, seed):
    expected = plain(seed)

    def run(sampler, view):
        requests = start(sampler, seed)
        truth = {request: twin.outputs[0].token_ids for request, twin in zip(requests, expected, strict=True)}
        drafter = oracle(random.Random(seed), truth, 0.2)
        return decode(sampler, requests, lambda prefixes: view(MODEL(prefixes).to(device)), drafter)

    for requests, _ in sharded(run, make_sampler(VOCAB, device, **LIMITS).args, [5, 9]):
        assert_plain(requests, seed)
