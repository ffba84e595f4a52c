"""Beams in an engine: mixed batches, overlap, cancelling, resuming, bad rows and the KV cache."""

import math

import pytest
import torch

from tests.backends.twins import differences, slots_of, summary
from tests.support import add, decode, make_sampler, no_sync, step, toy_model
from trt_sampler import FinishReason, Request, SamplingParams, StepInputs
from trt_sampler.sampling_utils import BEAM_SEARCH_PAD_TOKEN as PAD

VOCAB = 11
MODEL = toy_model(VOCAB)
BEAMS = {"use_beam_search": True, "max_tokens": 7}
KINDS = {
    "one": BEAMS | {"n": 1},
    "penalised": BEAMS | {"n": 3, "end_id": 4, "length_penalty": 1.0, "repetition_penalty": 1.5, "logprobs": 1},
    "scheduled": BEAMS | {"n": 2, "beam_width_array": [2, 6, 3], "stop_token_ids": [[1, 2], [8]]},
    "early": BEAMS | {"n": 2, "end_id": [0, 1, 2, 3], "early_stopping": True},
}


@pytest.fixture
def sampler(device):
    return make_sampler(VOCAB, device, max_beam_width=6, max_draft_len=2)


def alone(settings):
    sampler = make_sampler(VOCAB, max_beam_width=6)
    return summary(decode(sampler, [add(sampler, **settings)], MODEL)[0])


def advance(sampler, request, steps):
    for _ in range(steps):
        step(sampler, [request], MODEL(request.row_prefixes()))


def launch(sampler, request):
    return sampler.sample_async([request], MODEL(request.row_prefixes()).to(sampler.device))


def test_widths_samples_and_drafts_share_a_batch(sampler):
    mix = [
        *KINDS.values(),
        {"max_tokens": 5},
        {"top_k": 4, "n": 2, "seed": 1, "max_tokens": 9, "logprobs": 3},
    ]
    requests = [add(sampler, **settings) for settings in mix]

    def drafter(request):
        request.draft_ids = [1, 2] if request is requests[4] else []

    decode(sampler, requests, MODEL, drafter)
    assert [differences(alone(each), summary(r)) for each, r in zip(mix, requests, strict=True)] == [[]] * 6
    assert sampler.num_free_slots == 64


@pytest.mark.parametrize("kind", KINDS)
def test_overlapped_steps_give_the_same_beams(sampler, kind):
    request = add(sampler, **KINDS[kind])
    state = launch(sampler, request)
    while not request.finished:
        assert state.new_tokens.tolist() == [prefix[-1] for prefix in request.row_prefixes()]
        state, earlier = launch(sampler, request), state
        sampler.update_requests(earlier)
    sampler.update_requests(state)
    assert not differences(alone(KINDS[kind]), summary(request))


def test_rows_follow_the_schedule(sampler):
    request, rows = add(sampler, **BEAMS, beam_width_array=[2, 5, 3]), []
    while not request.finished:
        rows.append(request.num_rows)
        advance(sampler, request, 1)
    assert rows == [1, 2, 5, 3, 3, 3, 3]


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_preempted_search_resumes_in_other_slots(sampler, kind, steps):
    decode(sampler, [add(sampler, [5], **BEAMS, n=6) for _ in range(2)], MODEL)  # leaves the slots used
    request = add(sampler, **KINDS[kind])
    advance(sampler, request, steps)
    if not request.finished:
        indirection = sampler.get_cache_indirection(request).tolist()
        dropped = launch(sampler, request)
        sampler.preempt(request)
        add(sampler, temperature=1.0, n=2)
        sampler.add_request(request)
        sampler.update_requests(dropped)
        assert sampler.get_cache_indirection(request).tolist() == indirection
    assert not differences(alone(KINDS[kind]), summary(decode(sampler, [request], MODEL)[0]))


@pytest.mark.parametrize("steps", [0, 3])
def test_a_cancelled_request_returns_its_beams_so_far(sampler, steps):
    request = add(sampler, **BEAMS, n=3)
    advance(sampler, request, steps)
    so_far, in_flight = [prefix[1:] for prefix in request.row_prefixes()], launch(sampler, request)
    sampler.cancel(request)
    sampler.update_requests(in_flight)
    assert [output.token_ids for output in request.outputs] == so_far
    assert {output.finish_reason for output in request.outputs} == {FinishReason.CANCELLED}
    assert sampler.num_free_slots == 64


def test_spare_beams_are_dead_and_their_rows_ignored(sampler):
    request = add(sampler, use_beam_search=True, n=6, allowed_token_ids=[3, 5], max_tokens=2)
    state = step(sampler, [request], MODEL([[0]]))
    assert state.parents.tolist() == request.beam_parents == [0, 0, PAD, PAD, PAD, PAD]
    assert sampler.get_cache_indirection(request).tolist() == [[0, 0], [0, 1]] + [[PAD, PAD]] * 4
    logits = MODEL(request.row_prefixes())
    logits[2:] = math.nan
    step(sampler, [request], logits)
    assert sorted(output.token_ids for output in request.outputs) == [[3, 3], [3, 5], [5, 3], [5, 5]]
    assert request.error is None


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_beam_is_dropped_and_reported_unless_it_is_a_dead_end(sampler, value):
    request = add(sampler, **BEAMS, n=3)
    advance(sampler, request, 1)
    logits = MODEL(request.row_prefixes())
    logits[[0, 2]] = value
    step(sampler, [request], logits)
    assert (request.beam_parents, request.finished) == ([1, 1, 1], False)
    assert request.error == (None if value == -math.inf else "the logits hold a NaN or +inf")


@pytest.mark.parametrize(("end_id", "reason"), [(None, FinishReason.ERROR), (10, FinishReason.END_ID)])
def test_a_request_fails_only_with_no_beam_or_hypothesis_left(sampler, end_id, reason):
    request, other = add(sampler, **BEAMS, n=2, end_id=end_id), add(sampler)
    logits = torch.arange(11.0).repeat(3, 1)
    step(sampler, [request, other], logits[:2])
    logits[:2] = math.nan
    step(sampler, [request, other], logits)
    assert (request.finished, request.outputs[0].token_ids) == (True, [10])
    assert request.outputs[0].finish_reason is reason
    assert request.error == "the logits hold a NaN or +inf"
    assert other.outputs[0].token_ids == [10, 10]


def test_a_processor_gets_logprobs_and_its_exception_ends_the_request(sampler):
    def processor(token_ids, row):
        if len(token_ids) == 3:
            raise KeyError("no such item")
        return row + row.logsumexp(0)

    request = Request([0], SamplingParams(**BEAMS, n=2), logits_processors=[processor])
    sampler.add_request(request)
    decode(sampler, [request], MODEL)
    expected = alone(BEAMS | {"n": 2, "max_tokens": 2})
    assert request.outputs[0].token_ids == expected["outputs[0].token_ids"]
    assert request.outputs[0].score == pytest.approx(expected["outputs[0].score"], abs=1e-4)
    assert "no such item" in request.error


def test_a_bitmask_keeps_beams_within_a_catalogue(sampler):
    catalogue = [[1, 2, 3], [1, 2, 9], [1, 7, 7], [8, 2, 3]]
    request = add(sampler, use_beam_search=True, n=5, max_tokens=3)
    for at in range(3):
        prefixes = request.row_prefixes()
        masks = [[sum({1 << item[at] for item in catalogue if item[:at] == p[1:]})] for p in prefixes]
        step(sampler, [request], MODEL(prefixes), bitmask=torch.tensor(masks, dtype=torch.int32))
    assert sorted(output.token_ids for output in request.outputs) == catalogue


@pytest.mark.parametrize("kind", KINDS)
def test_cache_indirection_finds_each_beams_tokens(sampler, kind):
    """A cache that is never reordered holds, at each position, the token that each row took as input."""
    request = add(sampler, [3, 6], **KINDS[kind])
    cache = [[3]]
    while not request.finished:
        prefixes = request.row_prefixes()
        cache.append([prefix[-1] for prefix in prefixes])
        rows = sampler.get_cache_indirection(request).tolist()
        assert [[cache[at][row] for at, row in enumerate(beam)] for beam in rows] == prefixes
        state = step(sampler, [request], MODEL(prefixes))
        if not request.finished:
            assert [prefixes[at] for at in state.parents.tolist()] == [p[:-1] for p in request.row_prefixes()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n": 7}, "max_beam_width"),
        ({"beam_width_array": [2, 7]}, "max_beam_width"),
        ({"top_k": 5}, "top_k=5"),
        ({"top_p": 0.5}, "top_p=0.5"),
        ({"temperature": 0.5}, "temperature=0.5"),
    ],
)
def test_bad_settings_name_the_cause(settings, message):
    sampler = make_sampler(VOCAB, max_beam_width=6)
    with pytest.raises(ValueError, match=message):
        add(sampler, **BEAMS, **settings)
    assert sampler.num_free_slots == 64


def test_cache_indirection_needs_a_beam_request(sampler):
    with pytest.raises(ValueError, match="beam request"):
        sampler.get_cache_indirection(add(sampler))


def self_feeding(device):
    """A step of two searches whose logits depend on the last token and the beam, and what it writes."""
    sampler = make_sampler(VOCAB, device, max_beam_width=4)
    requests = [add(sampler, **BEAMS, n=4, repetition_penalty=1.3), add(sampler, **BEAMS, n=2, end_id=4)]
    slots, out = slots_of(sampler, requests), sampler.make_outputs(6)
    table, shift = MODEL([[token] for token in range(VOCAB + 6)]).to(device).split([VOCAB, 6])
    indirection = slots.new_empty(4, 9)
    out.new_tokens.zero_()

    def run():
        sampler.step(StepInputs(logits=table.index_select(0, out.new_tokens) + shift, slots=slots), out)
        sampler.trace_beams(slots[:4], indirection)

    return run, lambda: [out.new_tokens.tolist(), out.status.tolist(), indirection.tolist()]


@pytest.mark.gpu
def test_a_graph_replays_the_references_search():
    run_reference, expected = self_feeding("cpu")
    run, found = self_feeding("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for _ in range(8):
        run_reference()
        graph.replay()
        assert found() == expected()


@pytest.mark.gpu
def test_a_beam_step_and_its_indirection_make_no_sync():
    sampler = make_sampler(VOCAB, "cuda", max_beam_width=6)
    request, logits = add(sampler, **KINDS["scheduled"]), torch.arange(11.0, device="cuda").repeat(2, 1)
    with no_sync():
        sampler.sample_async([request], logits[:1])
        state = sampler.sample_async([request], logits)
        parents, indirection = state.parents, sampler.get_cache_indirection(request)
    assert indirection[:, 1].tolist() == parents.tolist()


def test_a_lone_beam_resumes_on_a_sampler_built_for_none(device):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, **KINDS["one"])
    advance(sampler, request, 2)
    sampler.preempt(request)
    sampler.add_request(request)
    assert sampler.get_cache_indirection(request).tolist() == [[0, 0, 0]]
    assert not differences(alone(KINDS["one"]), summary(decode(sampler, [request], MODEL)[0]))
