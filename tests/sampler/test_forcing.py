"""Forced tokens and the thinking budget."""

import math
import pickle
from dataclasses import replace

import pytest
import torch

from tests.sampler.helpers import INF, NAN, allow, emit, resume, tokens_of
from tests.support import add, decode, make_sampler, step
from trt_sampler import FinishReason, Request, RowError, SamplingParams

VOCAB = 12
ROW = torch.tensor([[0.4, 0.3, 0.2, 0.07, 0.03]]).log()
TAGS = {"thinking_start_ids": [7], "thinking_end_ids": [9]}
DRAWS = {
    "greedy": {},
    "temperature": {"temperature": 0.05},
    "top_k": {"top_k": 1},
    "top_p": {"top_p": 0.1},
    "filters": {"temperature": 0.05, "min_p": 0.5, "top_n_sigma": 0.1, "eta_cutoff": 0.3, "typical_p": 0.2},
    "watermark": {"temperature": 0.05, "watermark_key": 1, "watermark_context": 1},
}
# Each makes the next token 3, after the prompt [1].
FORCING = {
    "list": {"forced_token_ids": [3]},
    "budget": {"thinking_token_budget": 0, "thinking_start_ids": [1], "thinking_end_ids": [3]},
}


@pytest.fixture(params=FORCING)
def forcing(request):
    return FORCING[request.param]


def think(device, offered, prompt=(0,), **params):
    return emit(device, offered, VOCAB, prompt, **TAGS | params).token_ids


@pytest.mark.parametrize("draw", DRAWS)
def test_the_list_is_emitted_and_then_the_row_is_free(device, draw):
    assert emit(device, [1, 1, 1, 2], forced_token_ids=[3, 0, 3], **DRAWS[draw]).token_ids == [3, 0, 3, 2]


def test_the_list_counts_from_the_start_of_the_output(device):
    sampler = make_sampler(5, device)
    requests = [resume(sampler, [2, 2], [0] * count, forced_token_ids=[4, 3]) for count in range(3)]
    step(sampler, requests, ROW.expand(3, -1))
    assert [tokens_of(request)[-1] for request in requests] == [4, 3, 0]


def test_every_sample_gets_the_list(device):
    sampler = make_sampler(5, device)
    request = add(sampler, temperature=1.0, n=8, forced_token_ids=[4, 3], max_tokens=3, seed=0)
    decode(sampler, [request], lambda prefixes: ROW.expand(len(prefixes), -1))
    assert {tuple(output.token_ids[:2]) for output in request.outputs} == {(4, 3)}
    assert len({output.token_ids[2] for output in request.outputs}) > 1


@pytest.mark.parametrize(
    ("settings", "tokens", "reason"),
    [
        ({"end_id": 4}, [3, 4], FinishReason.END_ID),
        ({"end_id": 4, "min_tokens": 3}, [3, 4], FinishReason.END_ID),
        ({"stop_token_ids": [[3, 4]]}, [3, 4], FinishReason.STOP_WORDS),
        ({"max_tokens": 1}, [3], FinishReason.LENGTH),
    ],
    ids=str,
)
def test_stops_hold_for_forced_tokens(device, settings, tokens, reason):
    output = emit(device, [1, 1, 1], forced_token_ids=[3, 4, 5], **settings)
    assert (output.token_ids, output.finish_reason) == (tokens, reason)


@pytest.mark.parametrize(
    ("mode", "temperature", "logprob", "rank", "entropy"),
    [
        ("raw", None, -2.659, 4, 1.341),
        ("raw", 0.5, -2.659, 4, 1.341),
        ("tempered", 0.5, -4.100, 4, 1.051),
        ("processed", None, 0.0, 1, 0.0),
        ("processed", 0.5, 0.0, 1, 0.0),
    ],
)
def test_only_the_processed_scores_show_the_force(device, forcing, mode, temperature, logprob, rank, entropy):
    sampler = make_sampler(5, device)
    scores = {"logprobs": 1, "logprobs_mode": mode, "return_entropy": True, "return_kept_ids": True}
    request = add(sampler, [1], temperature=temperature, **scores, **forcing)
    step(sampler, [request], ROW)
    output = request.outputs[0]
    assert (output.token_ids, output.ranks) == ([3], [rank])
    assert [*output.logprobs, *output.entropies] == pytest.approx([logprob, entropy], abs=1e-3)
    assert next(iter(output.top_logprobs[0])) == (3 if mode == "processed" else 0)
    assert (list(output.kept_sets[0].ids), output.kept_sets[0].count) == ([3], 1)


@pytest.mark.parametrize("draw", ["greedy", "temperature", "top_p"])
@pytest.mark.parametrize(
    "ban",
    [
        {"bad_token_ids": [3]},
        {"bad_token_ids": [0, 1, 2, 3, 4]},
        {"allowed_token_ids": [0]},
        {"logit_bias": {3: -INF}},
        {"no_repeat_ngram_size": 2},
        {"min_tokens": 5, "min_tokens_banned_ids": [3]},
        {"dry_multiplier": 1e30, "dry_allowed_length": 1},
    ],
    ids=str,
)
def test_a_forced_token_beats_every_ban(device, forcing, ban, draw):
    sampler = make_sampler(5, device)
    request = add(sampler, [1, 3, 1], **forcing, **ban, **DRAWS[draw])
    step(sampler, [request], ROW)
    assert (tokens_of(request), request.error) == ([3], None)


@pytest.mark.parametrize("allowed", [[0, 1], []], ids=["others", "nothing"])
def test_a_forced_token_beats_the_grammar(device, forcing, allowed):
    sampler = make_sampler(5, device)
    request = add(sampler, [1], top_k=2, **forcing)
    step(sampler, [request], ROW, bitmask=allow([allowed], 5))
    assert (tokens_of(request), request.error) == ([3], None)


def test_a_token_that_the_model_rules_out_can_be_forced(device, forcing):
    sampler = make_sampler(5, device)
    request = add(sampler, [1], temperature=1.0, logprobs=0, **forcing)
    step(sampler, [request], [[0, 1, 2, -INF, 0]])
    assert (tokens_of(request), request.outputs[0].logprobs) == ([3], [-math.inf])


@pytest.mark.parametrize("draw", ["greedy", "temperature"])
@pytest.mark.parametrize(("column", "value"), [(0, NAN), (3, NAN), (4, INF)])
def test_a_bad_row_still_fails_and_fails_alone(device, forcing, draw, column, value):
    sampler = make_sampler(5, device)
    bad, good = (add(sampler, [1], **forcing, **DRAWS[draw]) for _ in range(2))
    logits = ROW.repeat(2, 1)
    logits[0, column] = value
    step(sampler, [bad, good], logits)
    assert (tokens_of(bad), tokens_of(good)) == ([], [3])
    assert RowError.RAW_NOT_FINITE.message in bad.error


@pytest.mark.parametrize("acceptance", ["strict", "rejection", "block", "relaxed"])
@pytest.mark.parametrize(("draft", "accepted"), [(0, []), (3, [0])])
def test_a_draft_is_accepted_only_if_it_is_the_forced_token(device, forcing, acceptance, draft, accepted):
    sampler = make_sampler(5, device, max_draft_len=1, acceptance=acceptance, relaxed_delta=100.0)
    requests = [add(sampler, [1], temperature=1.0, seed=seed, **forcing) for seed in range(8)]
    for request in requests:
        request.draft_ids, request.draft_probs = [draft], ROW.exp().to(device)
    step(sampler, requests, ROW.expand(16, -1))
    assert [(tokens_of(request)[0], request.accepted_drafts) for request in requests] == [(3, accepted)] * 8


@pytest.mark.parametrize("draw", DRAWS)
def test_a_spent_budget_forces_the_sequence_and_then_the_row_is_free(device, draw):
    settings = {"thinking_token_budget": 2, "thinking_forced_ids": [5, 9], **DRAWS[draw]}
    assert think(device, [1, 7, 3, 4, 2, 2, 2, 2, 2], **settings) == [1, 7, 3, 4, 5, 9, 2, 2, 2]


@pytest.mark.parametrize(
    ("prompt", "budget", "offered", "tokens"),
    [
        pytest.param([0], 0, [1, 7, 1, 1], [1, 7, 9, 1], id="a budget of 0"),
        pytest.param([0], 1, [1, 1, 9, 1], [1, 1, 9, 1], id="no block"),
        pytest.param([0], 2, [7, 1, 9, 1, 1], [7, 1, 9, 1, 1], id="closed by the model"),
        pytest.param([0], 2, [7, 1, 1, 1, 7, 1, 1, 1, 1], [7, 1, 1, 9, 7, 1, 1, 9, 1], id="two blocks"),
        pytest.param([0], 2, [7, 1, 7, 1, 1, 1], [7, 1, 7, 1, 1, 9], id="opened again"),
        pytest.param([0, 7], 2, [1, 1, 1, 1], [1, 1, 9, 1], id="opened by the prompt"),
        pytest.param([7], 0, [1, 1], [9, 1], id="opened by the first token"),
        pytest.param([7, 1], 2, [1, 1, 1], [1, 9, 1], id="partly spent in the prompt"),
        pytest.param([7, 1, 1, 1, 1], 2, [1, 1], [9, 1], id="overspent in the prompt"),
        pytest.param([7, 1, 9, 1], 0, [1, 1], [1, 1], id="closed in the prompt"),
        pytest.param([7, 9, 7, *[1] * 99], 100, [1, 1, 1], [1, 9, 1], id="opened long before"),
    ],
)
def test_where_a_block_is_open(device, prompt, budget, offered, tokens):
    assert think(device, offered, prompt, thinking_token_budget=budget) == tokens


@pytest.mark.parametrize(
    ("offered", "tokens"),
    [
        pytest.param([6, 7, 1, 1, 1, 1, 1, 1], [6, 7, 1, 1, 8, 8, 9, 1], id="not begun"),
        pytest.param([6, 7, 1, 8, 1, 1, 1], [6, 7, 1, 8, 8, 9, 1], id="one token begun"),
        pytest.param([6, 7, 8, 8, 1, 1], [6, 7, 8, 8, 9, 1], id="two tokens begun"),
        pytest.param([6, 7, 8, 1, 1, 1, 1, 1], [6, 7, 8, 1, 8, 8, 9, 1], id="begun and left"),
        pytest.param([6, 1, 7, 1, 1, 1], [6, 1, 7, 1, 1, 1], id="a broken start"),
    ],
)
def test_an_end_that_the_model_has_begun_is_finished_and_not_doubled(device, offered, tokens):
    tags = {"thinking_start_ids": [6, 7], "thinking_end_ids": [8, 8, 9]}
    assert think(device, offered, thinking_token_budget=2, **tags) == tokens


@pytest.mark.parametrize(
    ("prompt", "settings", "offered", "tokens"),
    [
        pytest.param([7], {"thinking_exit_ids": [4, 5]}, [1, 5, 1, 1, 1], [1, 5, 1, 1, 1], id="a tool call"),
        pytest.param([7, 1, 1, 5], {"thinking_exit_ids": [5]}, [1, 1], [1, 1], id="an earlier turn"),
        pytest.param([7, 1, 1, 5], {"end_id": 5}, [1, 1], [1, 1], id="an earlier turn's end id"),
        pytest.param([5, 7], {"thinking_exit_ids": [5]}, [1, 1, 1], [1, 1, 9], id="a block after it"),
        pytest.param([7], {"end_id": 5, "ignore_eos": True}, [5, 1, 1], [5, 1, 9], id="an ignored end id"),
        pytest.param(
            [7, 1, 1], {"thinking_exit_ids": [5], "thinking_forced_ids": [5, 9]}, [1] * 3, [5, 9, 1], id="a forced one"
        ),
    ],
)
def test_an_exit_closes_a_block_without_its_end(device, prompt, settings, offered, tokens):
    assert think(device, offered, prompt, thinking_token_budget=2, **settings) == tokens


@pytest.mark.parametrize(
    ("start", "end", "forced"), [([1], [1, 3], None), ([1, 2], [3, 1, 2], None), ([1], [3], [1, 3])]
)
def test_an_end_that_would_open_a_new_block_is_refused(start, end, forced):
    tags = {"thinking_start_ids": start, "thinking_end_ids": end, "thinking_forced_ids": forced}
    with pytest.raises(ValueError, match="cannot contain thinking_start_ids"):
        SamplingParams(thinking_token_budget=2, **tags)


def test_a_stored_request_with_such_an_end_opens_without_its_budget():
    params = SamplingParams(thinking_token_budget=2, max_tokens=5, **TAGS)
    stored = Request([1], params)
    vars(params)["thinking_end_ids"] = (7, 9)
    assert pickle.loads(pickle.dumps(stored)).params == SamplingParams(max_tokens=5)


def test_a_start_may_lie_across_the_end_of_the_prompt(device):
    assert think(device, [7, 1, 1], [6], thinking_token_budget=1, thinking_start_ids=[6, 7]) == [7, 1, 9]


def test_the_list_goes_before_the_budget(device):
    assert think(device, [1] * 5, thinking_token_budget=1, forced_token_ids=[7, 2, 2]) == [7, 2, 2, 9, 1]


def test_a_block_that_opens_and_is_spent_within_the_drafts(device):
    sampler = make_sampler(VOCAB, device, max_draft_len=6)
    request = add(sampler, thinking_token_budget=1, thinking_forced_ids=[5, 9], **TAGS)
    request.draft_ids = [7, 1, 5, 9, 1, 1]
    step(sampler, [request], torch.eye(VOCAB)[[7, 1, 1, 1, 1, 1, 1]])
    assert tokens_of(request) == [7, 1, 5, 9, 1, 1, 1]


@pytest.mark.parametrize(("prompt", "rejected", "tokens"), [([0], 7, [1, 1, 1, 1]), ([7], 9, [1, 1, 9, 1])])
def test_a_rejected_tag_leaves_no_trace(device, prompt, rejected, tokens):
    sampler = make_sampler(VOCAB, device, max_draft_len=2)
    request = add(sampler, prompt, thinking_token_budget=2, max_tokens=4, **TAGS)

    def draft(request):
        request.draft_ids = [rejected, 2] if not tokens_of(request) else []

    decode(sampler, [request], lambda prefixes: torch.eye(VOCAB)[[1] * len(prefixes)], draft)
    assert tokens_of(request) == tokens


@pytest.mark.parametrize(
    ("change", "tokens"),
    [
        ({"thinking_token_budget": 1}, [9, 1, 1]),
        ({"thinking_token_budget": 5}, [1, 1, 9]),
        ({"thinking_start_ids": [6], "thinking_token_budget": 5}, [1, 9, 1]),
        ({"thinking_end_ids": [2], "thinking_token_budget": 0}, [1, 1, 1]),
    ],
    ids=str,
)
def test_new_settings_apply_to_the_block_that_is_open(device, change, tokens):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, [6, 7, 2], thinking_token_budget=50, **TAGS)
    for at in range(5):
        if at == 2:
            sampler.update_params(request, replace(request.params, **change))
        step(sampler, [request], torch.eye(VOCAB)[[1]])
    assert tokens_of(request) == [1, 1, *tokens]


@pytest.mark.parametrize(
    ("name", "most"), [("thinking_start_ids", 64), ("thinking_end_ids", 64), ("thinking_forced_ids", 512)]
)
def test_a_tag_that_is_too_long_is_refused(name, most):
    fields = {"thinking_token_budget": 1, "thinking_start_ids": [1], "thinking_end_ids": [2]}
    assert len(getattr(SamplingParams(**fields | {name: [2] * most}), name)) == most
    with pytest.raises(ValueError, match=f"{name} may have at most {most} tokens, got {most + 1}"):
        SamplingParams(**fields | {name: [2] * (most + 1)})
