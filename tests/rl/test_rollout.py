import copy
from dataclasses import replace

import pytest
import torch

from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import Request, SamplingParams
from trt_sampler.rl import Rollout

VOCAB, PAD = 30, 29
SCORES = {"logprobs": 2, "logprobs_mode": "processed", "logprob_token_ids": [4, 1], "return_entropy": True}
SETTINGS = {**SCORES, "return_kept_ids": True, "temperature": 0.8, "top_p": 0.9}
MODEL = toy_model(VOCAB)


def tensors_of(rollout):
    return {name: value for name, value in vars(rollout).items() if isinstance(value, torch.Tensor)}


def logits_of(rollout):
    """The toy model's, with a row for each draw."""
    prompts = [row[real != 0].tolist() for row, real in zip(rollout.prompt_ids, rollout.prompt_mask, strict=True)]
    pairs = zip(prompts, rollout.completion_ids.tolist(), strict=True)
    prefixes = [prompt + row[:at] for prompt, row in pairs for at in range(len(row))]
    return MODEL(prefixes).unflatten(0, rollout.completion_ids.shape).to(rollout.completion_ids.device)


def roll_out(device, width, *settings, processors=None):
    """A request for each of the settings, with prompts of unequal length."""
    sampler = make_sampler(VOCAB, device, max_kept_ids=width)
    common = {"max_tokens": 10, "end_id": 3, "logprobs": 0, "logprobs_mode": "processed", "return_kept_ids": True}
    requests = [
        Request([5, 1, 5, 2, 7, 7][at % 3 :], SamplingParams(**common | each), logits_processors=processors)
        for at, each in enumerate(settings)
    ]
    for request in requests:
        sampler.add_request(request)
    return Rollout.from_requests(decode(sampler, requests, MODEL), pad_id=-100, device=device)


def assert_replays(rollout):
    torch.testing.assert_close(rollout.replay(logits_of(rollout)), rollout.logprobs, rtol=0, atol=1e-4)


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
    assert {tensor.device.type for tensor in tensors_of(rollout).values()} == {device}
    assert rollout.kept_counts.max() > rollout.kept_ids.shape[2] == 6


PENALTIES = {"repetition_penalty": 1.6, "frequency_penalty": 0.4, "presence_penalty": 0.7}
POLICIES = [
    {},
    {"temperature": 0.6},
    {"top_p": 0.9, "temperature": 1.7, "temperature_last": True},
    {"top_k": 8, **PENALTIES},
    {"temperature": 2.0, **PENALTIES, "penalty_last_n": 3},
    {"temperature": 2.0, **PENALTIES, "prompt_ignore_length": 2, "n": 2},
    {"min_p": 0.01, "logit_bias": {4: 2.0, 6: -torch.inf}, "repetition_penalty": 2.0},
    {"temperature": 1.0, "bad_token_ids": [0, [8], 9], "allowed_token_ids": range(20)},
    {"top_p": 0.95, "min_tokens": 4, "stop_token_ids": [4, 5], "min_tokens_banned_ids": [6, 7]},
    {"top_p": 0.95, "forced_token_ids": [20, 21]},
]


@pytest.mark.parametrize(
    ("mode", "width"), [("processed", 0), ("processed", 6), ("processed", VOCAB), ("tempered", 0), ("raw", 0)]
)
def test_it_replays_itself_under_each_rows_settings(device, mode, width):
    bias = {"temperature": 1.0, "embedding_bias": torch.linspace(-2, 2, VOCAB, device=device)}
    rollout = roll_out(device, width, *({**each, "logprobs_mode": mode} for each in (*POLICIES, bias)))
    assert_replays(rollout)
    assert [params.temperature for params in rollout.params[:2]] == [None, 0.6]


def test_the_gradient_passes_through_penalties_and_bans():
    rollout = roll_out("cpu", 2, {"top_k": 9, "max_tokens": 2, "bad_token_ids": [0], "logit_bias": {1: 3}, **PENALTIES})
    assert torch.autograd.gradcheck(rollout.replay, logits_of(rollout).double().requires_grad_())


@pytest.mark.parametrize(
    "ban",
    [{"no_repeat_ngram_size": 1}, {"bad_token_ids": [[7, 0]]}, {"stop_token_ids": [[7, 0]], "min_tokens": 2}],
    ids="-".join,
)
def test_a_ban_that_goes_by_the_history_replays_only_from_listed_sets(ban):
    assert_replays(roll_out("cpu", VOCAB, {"temperature": 1.0, **ban}))
    with pytest.raises(ValueError, match=f"^{next(iter(ban))} can drop the best tokens"):
        assert_replays(roll_out("cpu", 4, {"temperature": 1.0, **ban}))


def test_what_replay_cannot_repeat_is_named():
    sampler = make_sampler(VOCAB)
    updated = add(sampler, max_tokens=2, **SETTINGS)
    step(sampler, [updated], MODEL(updated.row_prefixes()))
    sampler.update_params(updated, replace(updated.params, temperature=2.0))
    for rollout, name in (
        (Rollout.from_requests(decode(sampler, [updated], MODEL)), "update_params"),
        (roll_out("cpu", VOCAB, {"top_k": 5, "dry_multiplier": 1.0}), "dry_multiplier"),
        (roll_out("cpu", VOCAB, {"top_k": 5}, processors=[lambda _, row: 2 * row]), "logits_processors"),
        (roll_out("cpu", VOCAB, {"top_k": 5, "return_kept_ids": False}), "return_kept_ids"),
    ):
        with pytest.raises(ValueError, match=name):
            assert_replays(rollout)
    with pytest.raises(ValueError, match=r"logits must have shape \[1, \d+, vocab\] or"):
        rollout.replay(logits_of(rollout)[:, 1:])


def test_a_row_that_failed_says_so_and_is_masked_out(device):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, n=2, max_tokens=2, **SETTINGS)
    step(sampler, [request], torch.zeros(request.num_rows, VOCAB))
    step(sampler, [request], torch.tensor([[torch.nan], [0]]).expand(2, VOCAB).contiguous())
    rollout = Rollout.from_requests([request])
    assert (rollout.failed.tolist(), rollout.completion_mask.tolist()) == ([True, False], [[0, 0], [1, 1]])
    for logprobs in (rollout.logprobs, rollout.replay(torch.zeros(2, 2, VOCAB))):
        assert (logprobs != 0).tolist() == [[False, False], [True, True]]


BANDS = [{"typical_p": 0.3}, {"xtc_probability": 0.7, "xtc_threshold": 0.05}]


def test_sets_that_lack_the_best_tokens_replay_from_their_ids(device):
    assert_replays(roll_out(device, VOCAB, *({"temperature": 0.8, **band} for band in BANDS)))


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
        assert list(tensors_of(rollout))[5:] == present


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
