"""A batch that changes from step to step gives each request its own results."""

import pickle
import random
import sys

import pytest
import torch

from tests.sampler.helpers import ints, tokens_of
from tests.sampler.test_bad_input import refused
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason, StepInputs

VOCAB = 64
LOOPS = {"repetition_detection": {"max_pattern_size": 1, "min_count": 2}}
KINDS = ({}, {}, {"logprobs": 2}, {"return_kept_ids": True}, {"n": 2, "top_k": 1})


def offering(tokens):
    return 100 * torch.eye(VOCAB)[list(tokens)]


@pytest.fixture
def carried(mocker):
    """Makes small batches take over from the one before, as large ones do."""
    mocker.patch.multiple("trt_sampler.sampler.batch", _CARRIED_FROM=1, _MOST_GONE_IN=2)


@pytest.mark.usefixtures("carried")
@pytest.mark.parametrize("kinds", [KINDS, KINDS[:-1]], ids=["samples", "single"])
@pytest.mark.parametrize(("shuffles", "leaving"), [(False, 0), (False, 2), (False, 8), (True, 1)])
def test_requests_come_go_and_change_places_with_a_step_in_flight(device, kinds, shuffles, leaving):
    sampler, rng = make_sampler(VOCAB, device), random.Random(0)
    running, offered, in_flight = [], {}, []
    for _ in range(8):
        for request in rng.sample(running, min(leaving, len(running))):
            sampler.cancel(request)
            running.remove(request)
            offered[request].pop()
        running += [add(sampler, **rng.choice(kinds)) for _ in range(max(20 - len(running), 1))]
        if shuffles:
            rng.shuffle(running)
        for request in running:
            offered.setdefault(request, []).append([rng.randrange(VOCAB) for _ in range(request.num_rows)])
        logits = offering(token for request in running for token in offered[request][-1])
        in_flight.append(sampler.sample_async(running, logits.to(device)))
        assert in_flight[-1].slots == [slot for request in running for slot in request.slots]
        if len(in_flight) == 2:
            sampler.update_requests(in_flight.pop(0))
    sampler.drain()
    for request, steps in offered.items():
        for output in request.outputs:
            assert output.token_ids == [tokens[output.index] for tokens in steps]
            if request.params.logprobs:
                assert [next(iter(top)) for top in output.top_logprobs] == output.token_ids
            if request.params.return_kept_ids:
                assert [kept.ids for kept in output.kept_sets] == [[token] for token in output.token_ids]


@pytest.mark.usefixtures("carried")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 2), (0, 2, 3)])
def test_a_request_that_comes_back_in_another_slot_is_found_there(order):
    sampler = make_sampler(VOCAB)
    requests = [add(sampler) for _ in range(4)]
    step(sampler, requests, offering([9] * 4))
    sampler.preempt(requests[1])
    usurper = add(sampler)
    sampler.add_request(requests[1])
    state = step(sampler, [requests[at] for at in order], offering(order))
    assert state.slots == [requests[at].slots[0] for at in order]
    assert list(map(tokens_of, requests)) == [[9, at] if at in order else [9] for at in range(4)]
    assert tokens_of(usurper) == []


@pytest.mark.usefixtures("carried")
@pytest.mark.parametrize(
    ("order", "words"),
    [((0, 2, 3, 0), ["[3]", "twice"]), ((0, 2, 3, 1), ["[3]", "not been"]), ((0, 1, 2, 3), ["[1]", "not been"])],
)
def test_a_batch_that_takes_over_is_checked_like_any_other(order, words):
    sampler = make_sampler(VOCAB)
    requests = [add(sampler) for _ in range(4)]
    step(sampler, requests, offering([9] * 4))
    sampler.preempt(requests[1])
    with refused(*words):
        step(sampler, [requests[at] for at in order], offering(order))


def test_a_slot_does_not_pass_its_scores_on():
    sampler = make_sampler(VOCAB)
    add(sampler, logprobs=1)
    sampler.cancel(add(sampler, logprobs=5))
    assert step(sampler, [add(sampler)], offering([1])).outputs.scores is None


def test_the_sampler_lets_go_of_the_tokens_of_a_request_that_has_left():
    sampler = make_sampler(VOCAB)
    held, never_held = add(sampler), add(make_sampler(VOCAB), max_tokens=0)
    step(sampler, [held], offering([1]))
    sampler.cancel(held)
    counts = [sys.getrefcount(request.internals.samples[0].tokens) for request in (held, never_held)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("finished", [False, True])
def test_a_request_is_refused_twice_beside_one_that_has_finished(finished):
    sampler = make_sampler(VOCAB)
    running, ended = add(sampler), add(sampler, max_tokens=0)
    with refused("requests[2]", "twice"):
        step(sampler, [running, ended, ended if finished else running], offering([1]))


@pytest.mark.parametrize("layer", ["requests", "tensors"])
def test_a_sample_that_ended_in_a_loop_stays_so_when_stored_and_resumed(device, layer):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, n=2, top_k=1, **LOOPS)
    for tokens in ([1, 1], [1, 2]):
        if layer == "requests":
            step(sampler, [request], offering(tokens))
        else:
            inputs = StepInputs(logits=offering(tokens).to(device), slots=ints(request.slots, device))
            sampler.step(inputs, sampler.make_outputs(2))
    sampler.preempt(request)
    request, sampler = pickle.loads(pickle.dumps(request)), make_sampler(VOCAB, device)
    assert [output.finish_reason for output in request.outputs] == [FinishReason.REPETITION, None]
    sampler.add_request(request)
    step(sampler, [request], offering([2]))
    assert request.finished
    assert (tokens_of(request), request.outputs[1].token_ids) == ([1, 1], [1, 2, 2])
    assert {output.finish_reason for output in request.outputs} == {FinishReason.REPETITION}
