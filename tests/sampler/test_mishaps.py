"""A lost state or a Ctrl-C costs no request a token, and the sampler no slot."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.backends.twins import differences, summary
from tests.sampler.helpers import tokens_of
from tests.support import add, decode, interrupted, make_sampler, step, toy_model
from trt_sampler import FinishReason, Request, SamplingParams

VOCAB, SLOTS = 12, 6
MODEL = toy_model(VOCAB)
SETTINGS = {
    "sampled": {"temperature": 1.0, "presence_penalty": 1.0, "logprobs": 1, "return_kept_ids": True},
    "samples": {"temperature": 2.0, "n": 2, "end_id": range(4)},
    "beams": {"use_beam_search": True, "n": 2, "end_id": range(3)},
}


def new_sampler(device):
    return make_sampler(VOCAB, device, max_num_sequences=SLOTS, max_seq_len=8, max_beam_width=2, max_kept_ids=VOCAB)


def new_requests():
    return [Request([1], SamplingParams(**each, seed=3, max_tokens=3)) for each in SETTINGS.values()]


def launch(sampler, requests):
    logits = MODEL([prefix for request in requests for prefix in request.row_prefixes()])
    return sampler.sample_async(requests, logits.to(sampler.device))


@pytest.fixture(scope="module")
def undisturbed():
    sampler, requests = new_sampler("cpu"), new_requests()
    finish(sampler, requests)
    return list(map(summary, requests))


def finish(sampler, requests):
    for request in requests:
        if not request.slots and not request.finished:
            sampler.add_request(request)
    decode(sampler, requests, MODEL)
    assert sampler.num_free_slots == SLOTS


def test_drain_goes_on_after_states_are_lost(device, undisturbed):
    sampler, requests = new_sampler(device), new_requests()
    for request in requests:
        sampler.add_request(request)
    for _ in range(2):
        launch(sampler, requests)
    with pytest.raises(RuntimeError, match=r"drain\(\) if their states are lost"):
        launch(sampler, requests)
    sampler.drain()
    assert len(tokens_of(requests[0])) == 2
    finish(sampler, requests)
    assert not any(map(differences, undisturbed, map(summary, requests)))


def test_a_drained_state_may_still_be_passed(device):
    sampler = new_sampler(device)
    request = add(sampler)
    state = launch(sampler, [request])
    sampler.drain()
    sampler.update_requests(state)
    assert len(tokens_of(request)) == 1


def prepared(name, sampler, requests):
    """Leads up to the named call, and returns it."""
    if name == "add_request":
        return lambda: [sampler.add_request(request) for request in requests]
    for request in requests:
        sampler.add_request(request)
    step(sampler, requests, MODEL([[1]] * sum(request.num_rows for request in requests)))
    if name == "sample_async":
        logits = MODEL([prefix for request in requests for prefix in request.row_prefixes()]).to(sampler.device)
        return lambda: sampler.sample_async(requests, logits)
    first = launch(sampler, requests)
    if name in ("preempt", "cancel"):
        return lambda: [getattr(sampler, name)(request) for request in requests]
    second = launch(sampler, requests)
    return sampler.drain if name == "drain" else lambda: [sampler.update_requests(each) for each in (first, second)]


@pytest.mark.parametrize("name", ["add_request", "sample_async", "update_requests", "preempt", "cancel", "drain"])
def test_an_interrupt_at_any_entry_or_return_is_never_silently_wrong(device, name, undisturbed):
    sampler, refusals = new_sampler(device), 0
    for number in itertools.count():
        requests = new_requests()
        was_interrupted = interrupted(prepared(name, sampler, requests), number)
        try:
            sampler.cancel(Request([1], SamplingParams()))
        except RuntimeError as error:
            assert "drain()" in str(error)  # noqa: PT017
            refusals += 1
        sampler.drain()
        finish(sampler, requests)
        for request, expected in zip(requests, undisturbed, strict=True):
            if FinishReason.CANCELLED not in [output.finish_reason for output in request.outputs]:
                assert differences(expected, summary(request)) == [], number
        if not was_interrupted:
            break
    assert refusals


def steer(name, sampler, request):
    if name == "update_params":  # with a list, which moves the tokens in the record
        sampler.update_params(request, replace(request.params, bad_token_ids=[[1, 2], 3], frequency_penalty=9.0))
    for index in {"stop": [0], "stop_all": [0, 1]}.get(name, ()):
        sampler.stop(request, index)


@pytest.mark.parametrize("name", ["stop", "stop_all", "update_params"])
def test_an_interrupt_leaves_a_stop_or_new_settings_undone_or_done(device, name):
    def outcome(number, name):
        request = Request([1], SamplingParams(temperature=2.0, n=2, seed=3, max_tokens=6, logprobs=0))
        sampler.add_request(request)
        sampler.update_requests(launch(sampler, [request]))
        launch(sampler, [request])
        was_interrupted = interrupted(lambda: steer(name, sampler, request), number)
        try:
            sampler.cancel(Request([1], SamplingParams()))
        except RuntimeError as error:
            refusals.append(str(error))
        sampler.drain()
        finish(sampler, [request])
        return was_interrupted, {**summary(request), "params": repr(request.params)}

    sampler, refusals = new_sampler(device), []
    stages = [outcome(-1, each)[1] for each in dict.fromkeys(["nothing", name.removesuffix("_all"), name])]
    reached = set()
    for number in itertools.count():
        was_interrupted, found = outcome(number, name)
        (stage,) = [at for at, expected in enumerate(stages) if not differences(expected, found)]
        reached.add(stage)
        if not was_interrupted:
            break
    assert len(reached) == len(stages)
    assert refusals
    assert all("drain()" in refusal for refusal in refusals)


def test_an_empty_step_with_a_finished_request_does_nothing(device):
    sampler = new_sampler(device)
    request = add(sampler, temperature=1.0, return_kept_ids=True, max_tokens=1)
    step(sampler, [request], torch.zeros(1, VOCAB))
    step(sampler, [request], torch.zeros(0, VOCAB))
    assert len(tokens_of(request)) == 1
    assert len(tokens_of(decode(sampler, [add(sampler, max_tokens=2)], MODEL)[0])) == 2
