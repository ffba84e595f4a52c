"""What an engine's scheduler does: overlap steps, cancel, reuse slots, preempt and resume."""

import pickle

import pytest
import torch

from tests.sampler.helpers import MIXED_SETTINGS, NAN, resume, run_alone, tokens_of
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import FinishReason, NoFreeSlots, Request, SamplingParams

VOCAB = 50
MODEL = toy_model(VOCAB)


def settings(name):
    return {"seed": 11, "max_tokens": 9, **MIXED_SETTINGS[name]}


def results(request):
    return [
        (out.token_ids, out.finish_reason, out.top_logprobs, out.kept_sets, out.cumulative_logprob)
        for out in request.outputs
    ]


def launch(sampler, requests):
    prefixes = [prefix for request in requests for prefix in request.row_prefixes()]
    return sampler.sample_async(requests, MODEL(prefixes).to(sampler.device))


def favouring(sampler, *tokens):
    return 9 * torch.eye(sampler.vocab_size, device=sampler.device)[list(tokens)]


@pytest.mark.parametrize("depth", [2, 4])
def test_overlapped_steps_give_the_results_of_plain_ones(device, backend, depth):
    sampler = make_sampler(VOCAB, device, backend=backend, max_steps_in_flight=depth)
    requests = [add(sampler, **settings(name)) for name in MIXED_SETTINGS]
    states = []
    while running := [request for request in requests if not request.finished]:
        states.append(launch(sampler, running))
        if len(states) == depth:
            sampler.update_requests(states.pop(0))
    for state in states:
        sampler.update_requests(state)
    assert list(map(results, requests)) == [
        results(run_alone(device, MODEL, VOCAB, **settings(name))) for name in MIXED_SETTINGS
    ]
    assert sampler.num_free_slots == 64


def test_next_step_runs_from_the_device_tokens_alone(device, backend):
    sampler = make_sampler(8, device, backend=backend)
    request = add(sampler, temperature=0.01, end_id=5)
    successor = favouring(sampler, *range(1, 8), 0)
    state = sampler.sample_async([request], successor[:1])
    while not request.finished:
        earlier, state = state, sampler.sample_async([request], successor[state.new_tokens])
        sampler.update_requests(earlier)
    sampler.update_requests(state)
    assert tokens_of(request) == [1, 2, 3, 4, 5]


def test_row_of_a_sequence_that_finished_in_flight_is_ignored(device, backend):
    sampler = make_sampler(4, device, backend=backend)
    request = add(sampler, temperature=0.01, end_id=2)
    first = sampler.sample_async([request], favouring(sampler, 2))
    second = sampler.sample_async([request], favouring(sampler, 1) * NAN)
    sampler.update_requests(first)
    sampler.update_requests(second)
    assert (tokens_of(request), request.outputs[0].finish_reason, request.error) == (
        [2],
        FinishReason.END_ID,
        None,
    )
    assert (first.new_tokens.tolist(), second.new_tokens.tolist()) == ([2], [0])


@pytest.mark.parametrize("in_flight", [1, 2], ids=["an ordinary token", "the end token"])
@pytest.mark.parametrize("leave", ["cancel", "preempt"])
def test_step_in_flight_reaches_neither_the_request_that_left_nor_its_slots_next_owner(
    device, backend, leave, in_flight
):
    sampler = make_sampler(4, device, backend=backend, max_num_sequences=1)
    old = add(sampler, end_id=2, logprobs=0)
    step(sampler, [old], favouring(sampler, 3))
    stale = sampler.sample_async([old], favouring(sampler, in_flight))
    getattr(sampler, leave)(old)
    new = add(sampler, temperature=0.01)
    assert new.row_prefixes() == [[0]]
    fresh = sampler.sample_async([new], favouring(sampler, 2))
    sampler.update_requests(stale)
    sampler.update_requests(fresh)
    assert (tokens_of(old), len(old.outputs[0].logprobs)) == ([3], 1)
    assert old.outputs[0].finish_reason is (FinishReason.CANCELLED if leave == "cancel" else None)
    assert (tokens_of(new), new.finished, sampler.num_free_slots) == ([2], False, 0)


@pytest.mark.parametrize("name", MIXED_SETTINGS)
def test_slots_next_owner_inherits_nothing(device, backend, name):
    sampler = make_sampler(VOCAB, device, backend=backend, max_num_sequences=3)
    everything = {key: value for other in MIXED_SETTINGS.values() for key, value in other.items()}
    old = add(sampler, range(40), **everything, embedding_bias=torch.arange(float(VOCAB)))
    sampler.update_requests(launch(sampler, [old]))
    sampler.cancel(old)
    (new,) = decode(sampler, [add(sampler, **settings(name))], MODEL)
    assert results(new) == results(run_alone(device, MODEL, VOCAB, **settings(name)))


def test_seeded_request_in_the_slot_of_a_routed_one_is_not_routed(device):
    sampler = make_sampler(VOCAB, device, backend="flashinfer", max_num_sequences=1)
    params = {"temperature": 1.0, "max_tokens": 9}
    decode(sampler, [add(sampler, **params)], MODEL)
    (seeded,) = decode(sampler, [add(sampler, seed=1, **params)], MODEL)
    assert results(seeded) == results(run_alone(device, MODEL, VOCAB, seed=1, **params))


@pytest.mark.parametrize("name", MIXED_SETTINGS)
def test_request_preempted_at_every_step_goes_on_as_it_would_have(device, name):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, **{**settings(name), "seed": None})
    while not request.finished:
        dropped = launch(sampler, [request])
        sampler.preempt(request)
        add(sampler)  # moves the request to other slots
        sampler.add_request(request)
        kept = launch(sampler, [request])
        sampler.update_requests(dropped)
        sampler.update_requests(kept)
    assert results(request) == results(run_alone(device, MODEL, VOCAB, **{**settings(name), "seed": request.seed}))


@pytest.mark.parametrize("name", MIXED_SETTINGS)
def test_preempted_request_can_be_pickled_and_resumed_by_another_sampler(device, name):
    first, second = make_sampler(VOCAB, device), make_sampler(VOCAB, device, seed=1)
    request = add(first, **settings(name))
    for _ in range(2):
        first.update_requests(launch(first, [request]))
    first.preempt(request)
    moved = pickle.loads(pickle.dumps(request))
    second.add_request(moved)
    assert results(decode(second, [moved], MODEL)[0]) == results(run_alone(device, MODEL, VOCAB, **settings(name)))


@pytest.mark.parametrize(
    ("args", "message"),
    [({"max_seq_len": 4}, "output_ids has 3 tokens"), ({"vocab_size": 3}, "output_ids holds id 3")],
)
def test_every_sample_of_a_resumed_request_must_fit_the_new_sampler(args, message):
    sampler = make_sampler(4)
    request = add(sampler, temperature=0, n=2, end_id=1)
    for tokens in ([1, 3], [3], [3]):
        step(sampler, [request], favouring(sampler, *tokens))
    sampler.preempt(request)
    with pytest.raises(ValueError, match=message):
        make_sampler(**{"vocab_size": 4, **args}).add_request(request)


@pytest.mark.parametrize("name", [name for name in MIXED_SETTINGS if name != "samples"])
def test_output_ids_go_on_as_the_request_would_have(device, name):
    whole = run_alone(device, MODEL, VOCAB, **settings(name))
    sampler = make_sampler(VOCAB, device)
    (resumed,) = decode(sampler, [resume(sampler, output=tokens_of(whole)[:4], **settings(name))], MODEL)
    assert results(resumed)[0][:2] == results(whole)[0][:2]


def test_request_may_sit_out_steps(device):
    sampler = make_sampler(VOCAB, device)
    request, other = add(sampler, **settings("penalties")), add(sampler)
    while not request.finished:
        sampler.update_requests(launch(sampler, [other]))
        sampler.update_requests(launch(sampler, [request, other]))
    assert results(request) == results(run_alone(device, MODEL, VOCAB, **settings("penalties")))


def test_a_list_that_is_changed_in_place_is_read_again(device):
    sampler = make_sampler(4, device)
    first, second = batch = [add(sampler), add(sampler)]
    step(sampler, batch, favouring(sampler, 1, 2))
    batch.reverse()
    step(sampler, batch, favouring(sampler, 1, 2))
    assert (tokens_of(first), tokens_of(second)) == ([1, 2], [2, 1])


@pytest.mark.parametrize("finished", [0, 1], ids=["no request", "a finished request"])
def test_step_may_have_no_rows(device, backend, finished):
    sampler = make_sampler(VOCAB, device, backend=backend)
    requests = decode(sampler, [add(sampler, max_tokens=1, logprobs=1) for _ in range(finished)], MODEL)
    assert step(sampler, requests, torch.zeros(0, VOCAB)).new_tokens.tolist() == []


def test_prompt_may_be_empty(device):
    sampler = make_sampler(4, device)
    request = add(sampler, [], repetition_penalty=2, no_repeat_ngram_size=2, bad_token_ids=[[0, 3]])
    step(sampler, [request], favouring(sampler, 3))
    assert tokens_of(request) == [3]


def test_slots_are_counted_and_a_refused_request_fits_later():
    sampler = make_sampler(4, max_num_sequences=4)
    holder, waiting = add(sampler, temperature=1, n=3), Request([0], SamplingParams(temperature=1, best_of=2))
    with pytest.raises(NoFreeSlots, match=r"needs 2 slots .* 1 of max_num_sequences=4"):
        sampler.add_request(waiting)
    assert (len(set(holder.slots)), waiting.slots, waiting.seed, sampler.num_free_slots) == (3, (), None, 1)
    sampler.cancel(holder)
    sampler.add_request(waiting)
    assert (holder.slots, len(waiting.slots), sampler.num_free_slots) == ((), 2, 2)


def test_cancel_ends_only_the_samples_that_still_run():
    sampler = make_sampler(4)
    request = add(sampler, temperature=0, n=2, end_id=1)
    step(sampler, [request], favouring(sampler, 1, 2))
    sampler.cancel(request)
    assert [output.finish_reason for output in request.outputs] == [
        FinishReason.END_ID,
        FinishReason.CANCELLED,
    ]


@pytest.mark.parametrize("leave", ["cancel", "preempt"])
def test_finished_request_is_left_alone(leave):
    sampler = make_sampler(VOCAB)
    (request,) = decode(sampler, [add(sampler, max_tokens=1)], MODEL)
    getattr(sampler, leave)(request)
    assert (request.outputs[0].finish_reason, sampler.num_free_slots) == (FinishReason.LENGTH, 64)


def test_waiting_request_can_be_cancelled():
    request = Request([0])
    make_sampler(4).cancel(request)
    assert (request.finished, request.outputs[0].finish_reason) == (True, FinishReason.CANCELLED)


def test_states_are_taken_once_and_in_order(device):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler)
    first, second = launch(sampler, [request]), launch(sampler, [request])
    with pytest.raises(RuntimeError, match="max_steps_in_flight=2"):
        launch(sampler, [request])
    with pytest.raises(ValueError, match="in order"):
        sampler.update_requests(second)
    sampler.update_requests(first)
    with pytest.raises(ValueError, match="once"):
        sampler.update_requests(first)
    sampler.update_requests(second)
    assert tokens_of(request) == tokens_of(run_alone(device, MODEL, VOCAB, max_tokens=2))


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode_may_come_and_go(device, backend, built_inside):
    with torch.inference_mode(built_inside):
        sampler = make_sampler(4, device, backend=backend)
        request = add(sampler, temperature=0.01)
        step(sampler, [request], favouring(sampler, 1))
    with torch.inference_mode(not built_inside):
        late = add(sampler, temperature=0.01)
        step(sampler, [request], favouring(sampler, 2).requires_grad_())
        step(sampler, [late], favouring(sampler, 3))
    assert (tokens_of(request), tokens_of(late)) == ([1, 2], [3])
