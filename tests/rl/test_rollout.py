import copy

import pytest
import torch

from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import Request, SamplingParams
from trt_sampler.request import scores
from trt_sampler.rl import Rollout, replay_logprobs

VOCAB, PAD = 30, 29
SCORES = {"logprobs": 2, "logprobs_mode": "processed", "logprob_token_ids": [4, 1], "return_entropy": True}
SETTINGS = {**SCORES, "return_kept_ids": True, "temperature": 0.8, "top_p": 0.9}
MODEL = toy_model(VOCAB)


def assert_holds(rollout, requests):
    """Against the lists that the requests give."""
    pairs = [(request, output) for request in requests for output in request.outputs]
    longest, width = max(output.num_tokens for _, output in pairs), rollout.kept_ids.shape[2]
    assert len(rollout.completion_ids) == len(pairs)
    for row, (request, output) in enumerate(pairs):
        spare = rollout.prompt_ids.shape[1] - len(request.prompt_ids)
        assert rollout.prompt_ids[row].tolist() == [PAD] * spare + request.prompt_ids
        assert rollout.prompt_mask[row].tolist() == [0] * spare + [1] * len(request.prompt_ids)
        top = [list(each.items())[:2] or [(-1, -torch.inf)] * 2 for each in output.top_logprobs]
        for name, values, padding in (
            ("completion_ids", output.token_ids, PAD),
            ("completion_mask", [1] * output.num_tokens, 0),
            ("logprobs", output.logprobs, 0),
            ("entropies", output.entropies, 0),
            ("ranks", output.ranks, 0),
            ("top_ids", [[token for token, _ in each] for each in top], [-1, -1]),
            ("top_logprobs", [[value for _, value in each] for each in top], [0, 0]),
            ("named_logprobs", [[each.get(at, torch.nan) for at in (4, 1)] for each in output.named_logprobs], [0, 0]),
            ("kept_ids", [kept.ids + [-1] * (width - len(kept.ids)) for kept in output.kept_sets], [-1] * width),
            ("kept_counts", [kept.count for kept in output.kept_sets], 0),
        ):
            actual = getattr(rollout, name)[row]
            expected = actual.new_tensor(values + [padding] * (longest - output.num_tokens))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.fixture
def requests(device):
    """A neighbour that asks for more makes the rows of the first steps wider than the later ones."""
    sampler = make_sampler(VOCAB, device, max_kept_ids=6, max_draft_len=2)
    requests = [
        add(sampler, [1, 2, 3], n=3, max_tokens=7, end_id=list(range(5)), **SETTINGS),
        add(sampler, [4], n=2, best_of=4, max_tokens=3, **SETTINGS),
        add(sampler, [5, 6], max_tokens=9, **SETTINGS),
        add(sampler, [7], max_tokens=0, **SETTINGS),
    ]

    def draft(request):
        if request is requests[2]:
            request.draft_ids = MODEL(request.row_prefixes()).argmax(1).tolist()

    decode(sampler, [*requests, add(sampler, max_tokens=2, logprobs=9, logprob_token_ids=[7, 8, 9])], MODEL, draft)
    return requests


def test_it_holds_what_the_outputs_hold(requests, device):
    rollout = Rollout.from_requests(requests, pad_id=PAD, device=device)
    assert_holds(rollout, requests)
    assert {tensor.device.type for tensor in vars(rollout).values()} == {device}
    assert rollout.kept_counts.max() > rollout.kept_ids.shape[2] == 6


def test_it_decodes_no_token(requests, mocker):
    spy = mocker.spy(scores, "decode")
    assert Rollout.from_requests([requests[0], requests[2]]).logprobs.shape == (4, 9)
    assert spy.call_count == 0


def test_it_replays_to_its_own_logprobs(requests):
    rollout = Rollout.from_requests(requests[:1])
    prefixes = [[1, 2, 3, *row[:at]] for row in rollout.completion_ids.tolist() for at in range(len(row))]
    logits = MODEL(prefixes).unflatten(0, rollout.completion_ids.shape)
    sets = {"kept_ids": rollout.kept_ids, "kept_counts": rollout.kept_counts}
    replayed = replay_logprobs(logits, rollout.completion_ids, temperature=0.8, **sets)
    torch.testing.assert_close(replayed, rollout.logprobs, rtol=0, atol=1e-4)


BANDS = [{"typical_p": 0.3}, {"xtc_probability": 0.7, "xtc_threshold": 0.05}]


@pytest.mark.parametrize("band", [*BANDS, {"forced_token_ids": [3, 4]}], ids=str)
@pytest.mark.parametrize("temperature_last", [False, True])
def test_sets_that_lack_the_best_tokens_replay_from_their_ids(device, band, temperature_last):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, [1], n=4, max_tokens=6, temperature_last=temperature_last, **SETTINGS, **band)
    rollout = Rollout.from_requests(decode(sampler, [request], MODEL))
    tokens = rollout.completion_ids
    logits = MODEL([[1, *row[:at]] for row in tokens.tolist() for at in range(6)]).unflatten(0, tokens.shape)
    by_counts = {"temperature": 0.8, "kept_counts": rollout.kept_counts}
    replayed = replay_logprobs(logits, tokens, kept_ids=rollout.kept_ids, **by_counts)
    torch.testing.assert_close(replayed, rollout.logprobs, rtol=0, atol=1e-4)
    assert (replay_logprobs(logits, tokens, **by_counts) - rollout.logprobs).abs().max() > 0.1


@pytest.mark.parametrize("band", BANDS, ids=str)
def test_such_a_set_is_refused_if_it_overflowed_and_a_neighbours_is_not(band):
    sampler, flat = make_sampler(VOCAB, max_kept_ids=3), torch.zeros(3, VOCAB)
    requests = [add(sampler, **SETTINGS | settings) for settings in ({}, band | {"top_k": 3}, band)]
    step(sampler, requests, flat)
    assert Rollout.from_requests(requests[:2]).kept_counts.max() > 3
    with pytest.raises(ValueError, match=f"{next(iter(band))} can drop the best tokens.* max_kept_ids=3"):
        Rollout.from_requests(requests)


def test_a_restored_request_keeps_its_scores_and_tokens_from_elsewhere_have_none(device):
    sampler = make_sampler(VOCAB, device)
    request = Request([1], SamplingParams(max_tokens=5, **SETTINGS), output_ids=[8, 9])
    sampler.add_request(request)
    step(sampler, [request], MODEL(request.row_prefixes()))
    sampler.preempt(request)
    restored = copy.deepcopy(request)
    sampler.add_request(restored)
    rollout = Rollout.from_requests(decode(sampler, [restored], MODEL), pad_id=PAD)
    assert_holds(rollout, [restored])
    assert rollout.logprobs.isnan().tolist() == [[True, True, False, False, False]]


def test_what_was_not_asked_for_is_none():
    sampler = make_sampler(VOCAB)
    for settings, present in (({}, []), ({"return_entropy": True}, ["entropies"])):
        rollout = Rollout.from_requests(decode(sampler, [add(sampler, max_tokens=2, **settings)], MODEL))
        assert [name for name, value in vars(rollout).items() if value is not None][4:] == present


def test_an_unstarted_request_has_no_columns():
    rollout = Rollout.from_requests([Request([1], SamplingParams(n=2, **SETTINGS))])
    assert (rollout.logprobs.shape, rollout.kept_ids.shape) == ((2, 0), (2, 0, 0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [([], "must not be empty"), ([{"use_beam_search": True}], "beam search"), ([{}, {"logprobs": 0}], "logprobs=0")],
)
def test_what_cannot_form_a_rollout_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Rollout.from_requests([Request([0], SamplingParams(**each)) for each in settings])
