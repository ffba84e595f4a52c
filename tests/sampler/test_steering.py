"""`stop` and `update_params`: what a server does to a request in the middle of its generation."""

import copy
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.backends.twins import differences, settings_of, summary
from tests.cases import random_params
from tests.integrations import sharding
from tests.sampler.helpers import step_inputs, tokens_of
from tests.support import add, decode, make_sampler, no_sync, step, toy_model
from trt_sampler import FinishReason, Request, SamplingParams
from trt_sampler.features import NAMED

VOCAB = 24
MODEL = toy_model(VOCAB)
SAMPLES = {"temperature": 1.0, "n": 3, "seed": 1, "max_tokens": 8, "logprobs": 1}


def launch(sampler, requests, model=MODEL):
    logits = model([prefix for request in requests for prefix in request.row_prefixes()])
    return sampler.sample_async(requests, logits.to(sampler.device))


def advance(sampler, request, steps):
    for _ in range(steps):
        sampler.update_requests(launch(sampler, [request]))


def never_waiting(device):
    return no_sync() if device == "cuda" else nullcontext()


@pytest.mark.parametrize("in_flight", [0, 1, 2])
def test_a_stopped_sample_keeps_what_was_delivered_and_the_others_go_on(device, in_flight):
    sampler = make_sampler(VOCAB, device)
    (free,) = decode(sampler, [add(sampler, **SAMPLES)], MODEL)
    request = add(sampler, **SAMPLES)
    advance(sampler, request, 3)
    states = [launch(sampler, [request]) for _ in range(in_flight)]
    with never_waiting(device):
        sampler.stop(request, 1)
    assert (request.live_samples, request.num_rows, len(request.slots)) == ([0, 2], 2, 3)
    for state in states:
        sampler.update_requests(state)
    decode(sampler, [request], MODEL)
    for output, whole, count in zip(request.outputs, free.outputs, (8, 3, 8), strict=True):
        assert output.token_ids == whole.token_ids[:count]
        assert output.logprobs == pytest.approx(whole.logprobs[:count], abs=1e-5)
        assert output.finish_reason is (FinishReason.LENGTH if count == 8 else FinishReason.STOP_WORDS)


def test_stopping_the_last_sample_frees_the_slots_for_an_owner_who_inherits_nothing(device, backend):
    sampler = make_sampler(VOCAB, device, max_num_sequences=2, backend=backend)
    request = add(sampler, temperature=1.0, n=2)
    state = launch(sampler, [request])
    for index in (0, 0, 1, 1):
        sampler.stop(request, index)
    assert (request.finished, request.error, sampler.num_free_slots) == (True, None, 2)
    heir = add(sampler, temperature=1.0, n=2, max_tokens=2)
    sampler.update_requests(state)
    assert [output.num_tokens for output in request.outputs + heir.outputs] == [0] * 4
    assert [output.num_tokens for output in decode(sampler, [heir], MODEL)[0].outputs] == [2, 2]


@pytest.mark.parametrize("when", ["before it is added", "while it is preempted", "before it is preempted"])
def test_a_stop_outlasts_preemption_and_a_copy(device, when):
    sampler, request = make_sampler(VOCAB, device), Request([0], SamplingParams(**SAMPLES))
    if when != "before it is added":
        sampler.add_request(request)
    if when == "while it is preempted":
        sampler.preempt(request)
    sampler.stop(request, 2)
    sampler.preempt(request)
    request = copy.deepcopy(request)
    sampler.add_request(request)
    assert [output.num_tokens for output in decode(sampler, [request], MODEL)[0].outputs] == [8, 8, 0]


def test_a_tensor_level_step_skips_a_stopped_sample(device):
    sampler = make_sampler(VOCAB, device)
    request, out = add(sampler, **SAMPLES), sampler.make_outputs(3)
    sampler.stop(request, 1)
    sampler.step(step_inputs(sampler, [request], MODEL([[0]] * 3).to(device)), out)
    assert out.counts.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("params", "index", "message"),
    [
        (SAMPLES, 3, r"index must be in \[0, 2\]"),
        (SAMPLES, -1, r"index must be in \[0, 2\]"),
        (SAMPLES, "0", "index must be an integer"),
        ({"use_beam_search": True, "n": 2}, 0, "use_beam_search"),
    ],
)
def test_a_stop_that_is_refused_changes_nothing(params, index, message):
    sampler = make_sampler(VOCAB, max_beam_width=2)
    request = add(sampler, **params)
    before = summary(request)
    with pytest.raises(ValueError, match=message):
        sampler.stop(request, index)
    assert summary(request) == before


def test_another_samplers_request_is_refused():
    request, other = add(make_sampler(VOCAB)), make_sampler(VOCAB)
    with pytest.raises(ValueError, match="another sampler"):
        other.stop(request, 0)
    with pytest.raises(ValueError, match="another sampler"):
        other.update_params(request, request.params)


def other_params(rng, params, vocab, **options):
    """A new random mix, but for what `update_params` cannot change."""
    kept = ("n", "best_of", "seed", *(setting.name for setting in NAMED["scores"].settings))
    fixed = {name: getattr(params, name) for name in kept} | ({"temperature": 1.1} if params.num_slots > 1 else {})
    return random_params(rng, vocab, **fixed | options)


@pytest.mark.parametrize("seed", range(40))
def test_new_settings_go_on_as_a_request_that_is_rebuilt_from_its_tokens(device, seed):
    """Between two mixes the lists, and with them the tokens' place in the record, grow and shrink."""
    rng, sampler = random.Random(seed), make_sampler(VOCAB, device)
    old = random_params(rng, VOCAB, max_tokens=rng.choice([5, 20]), end_id=None, stop_token_ids=None)
    new = other_params(rng, old, VOCAB, max_tokens=12)
    request = Request(rng.choices(range(VOCAB), k=5), old)
    sampler.add_request(request)
    advance(sampler, request, 2)
    states, slots = [launch(sampler, [request]) for _ in range(seed % 3)], request.slots
    with never_waiting(device):
        sampler.update_params(request, new)
    assert request.slots == slots
    for state in states:
        sampler.update_requests(state)
    count, before = len(tokens_of(request)), copy.deepcopy(request.outputs[0])
    if request.finished:
        assert request.outputs[0].finish_reason is not FinishReason.LENGTH
        return
    rebuilt = Request(request.prompt_ids, new, output_ids=tokens_of(request))
    if rebuilt.outputs[0].finish_reason:  # a new stop does not look back at the last token, and a rebuilt request does
        return
    sampler.add_request(rebuilt)
    decode(sampler, [request, rebuilt], MODEL)
    ours, theirs = (each.outputs[0].since(count) for each in (request, rebuilt))
    for name in ("token_ids", "finish_reason", "logprobs", "top_logprobs", "entropies", "kept_sets"):
        assert not differences({name: getattr(theirs, name)}, {name: getattr(ours, name)}), settings_of(new)
    assert (request.outputs[0].logprobs or [])[:count] == (before.logprobs or [])
    assert (request.params, request.seed) == (new, old.seed)


def test_steps_in_flight_keep_the_old_settings_and_an_ending_in_flight_stands(device, backend):
    sampler = make_sampler(VOCAB, device, backend=backend)
    goes_on, ends = (add(sampler, temperature=1.0, allowed_token_ids=[3], max_tokens=most) for most in (9, 2))
    states = [launch(sampler, [goes_on, ends]) for _ in range(2)]
    for request in (goes_on, ends):
        sampler.update_params(request, SamplingParams(temperature=1.0, allowed_token_ids=[5], max_tokens=4))
    sampler.update_requests(states[0])
    last = launch(sampler, [goes_on, ends])
    sampler.update_requests(states[1])
    sampler.update_requests(last)
    decode(sampler, [goes_on], MODEL)
    assert (tokens_of(goes_on), tokens_of(ends)) == ([3, 3, 5, 5], [3, 3])


def test_flashinfer_routes_by_the_new_settings(device):
    sampler = make_sampler(VOCAB, device, backend="flashinfer")
    request = add(sampler, temperature=1.0, top_k=2, n=8)
    row = torch.arange(VOCAB) / 100.0
    for fields, allowed in (
        ({"top_k": 2}, range(22, 24)),
        ({"allowed_token_ids": [4, 5]}, range(4, 6)),
        ({"top_k": 12}, range(12, 24)),
    ):
        sampler.update_params(request, SamplingParams(temperature=1.0, n=8, **fields))
        drawn = {token for _ in range(3) for token in step(sampler, [request], row.expand(8, -1)).new_tokens.tolist()}
        assert drawn <= set(allowed)
        assert len(drawn) > len(allowed) // 2


def test_new_settings_reach_the_tensor_level_step_and_keep_its_tokens(device):
    sampler = make_sampler(VOCAB, device)
    request, out = add(sampler, [0]), sampler.make_outputs(1)
    batch = step_inputs(sampler, [request], torch.arange(VOCAB).float().to(device)[None])
    for _ in range(3):
        sampler.step(batch, out)
    with pytest.raises(ValueError, match="up to 3 tokens"):
        sampler.update_params(request, SamplingParams(max_tokens=3))
    sampler.update_params(request, SamplingParams(bad_token_ids=[[23, 23, 23, 23]], max_tokens=4))
    sampler.step(batch, out)
    sampler.preempt(request)
    assert (tokens_of(request), request.outputs[0].finish_reason) == ([23, 23, 23, 22], FinishReason.LENGTH)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 2}, "cannot change n, from 3 to 2"),
        ({"best_of": 4}, "cannot change best_of"),
        ({"seed": 2}, "cannot change seed"),
        ({"use_beam_search": True}, "cannot change use_beam_search"),
        ({"logprobs": 2}, "cannot change logprobs"),
        ({"logprobs_mode": "processed"}, "cannot change logprobs_mode"),
        ({"return_entropy": True}, "cannot change return_entropy"),
        ({"max_tokens": 3}, "max_tokens=3 leaves no room"),
        ({"end_id": VOCAB}, "end_id holds id 24"),
        ({"logit_bias": {1: 1.0, 2: 1.0}}, "max_logit_bias=1"),
    ],
)
def test_a_change_that_is_refused_changes_nothing(device, change, message):
    sampler = make_sampler(VOCAB, device, max_logit_bias=1)
    request, twin = add(sampler, **SAMPLES), add(sampler, **SAMPLES)
    advance(sampler, request, 2)
    state = launch(sampler, [request])
    with pytest.raises(ValueError, match=message):
        sampler.update_params(request, replace(request.params, **change))
    sampler.update_requests(state)
    decode(sampler, [request, twin], MODEL)
    assert differences(summary(twin), summary(request)) == []


def test_max_tokens_must_leave_room_behind_the_drafts_in_flight(device):
    sampler = make_sampler(VOCAB, device, max_draft_len=3)
    request = add(sampler, allowed_token_ids=[3])
    request.draft_ids = [3, 3, 3]
    state = launch(sampler, [request])
    with pytest.raises(ValueError, match="up to 4 tokens"):
        sampler.update_params(request, SamplingParams(max_tokens=4))
    sampler.update_params(request, SamplingParams(allowed_token_ids=[4], max_tokens=5))
    sampler.update_requests(state)
    assert tokens_of(decode(sampler, [request], MODEL)[0]) == [3, 3, 3, 3, 4]


def test_beams_are_refused_and_a_finished_request_stays_as_it_is():
    sampler = make_sampler(VOCAB, max_beam_width=2)
    beams, finished = add(sampler, use_beam_search=True, n=2), add(sampler, max_tokens=0)
    with pytest.raises(ValueError, match="use_beam_search=True"):
        sampler.update_params(beams, replace(beams.params, presence_penalty=1.0))
    sampler.update_params(finished, SamplingParams(max_tokens=5))
    assert (finished.finished, finished.params.max_tokens) == (True, 0)


def test_shards_follow_both_calls_and_shared_rows(device):
    """The new settings move one request from candidates to a gather, and the other one back."""

    def run(sampler, view):
        def model(prefixes):
            return view(sharding.tied_model(prefixes).to(device))

        first = add(sampler, sharding.PROMPT, top_k=5, n=3, max_tokens=5, logprobs=2)
        second = add(sampler, sharding.PROMPT, top_p=0.8, max_tokens=5)
        logits = model([[0], sharding.PROMPT])
        sampler.update_requests(sampler.sample_async([first, second], logits, logits_rows=[1] * 4))
        state = launch(sampler, [first, second], model)
        sampler.stop(first, 1)
        sampler.update_params(first, replace(first.params, top_k=None, top_p=0.7, logit_bias={9: 3.0}))
        sampler.update_params(second, replace(second.params, top_k=4, repetition_penalty=2.0))
        sampler.update_requests(state)
        return list(map(sharding.report, decode(sampler, [first, second], model)))

    args = sharding.make_args(device)
    for reports, _ in sharding.sharded(run, args, sharding.WIDTHS[2]):
        sharding.assert_same_reports(reports, sharding.whole(run, args))
