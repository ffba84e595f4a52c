"""Logprobs, ranks, entropy, kept sets and prompt logprobs."""

import math

import pytest
import torch

from tests.sampler.helpers import INF, NAN, random_logits, resume, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import KeptSet, Request, SamplingParams

VOCAB = 200
SETTINGS = {"temperature": 1.6, "top_k": 30, "logit_bias": {5: 6.0}}


def distribution(row, mode):
    """The logprobs that SETTINGS give in a mode, and the ids from best to worst."""
    row = row.double()
    if mode == "processed":
        row[5] += 6
    order = row.argsort(descending=True, stable=True)
    if mode == "processed":
        row[order[30:]] = -INF
    return (row / (1 if mode == "raw" else 1.6)).log_softmax(0), order.tolist()


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("num_top", [0, 3, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scores_are_those_of_the_modes_distribution(device, mode, num_top, dtype):
    rows, named = random_logits(6, VOCAB).to(dtype), [199, 5, 0]
    sampler = make_sampler(VOCAB, device)
    request = add(
        sampler,
        logprobs=num_top,
        logprobs_mode=mode,
        logprob_token_ids=named,
        return_entropy=True,
        **SETTINGS,
    )
    for row in rows:
        step(sampler, [request], row[None])
    (output,) = request.outputs
    for at, token in enumerate(output.token_ids):
        logprobs, order = distribution(rows[at], mode)
        top = {id_: logprobs[id_].item() for id_ in [*order[:num_top], token]}
        assert output.logprobs[at] == pytest.approx(top[token], abs=1e-4)
        assert output.ranks[at] == 1 + order.index(token)
        assert list(output.top_logprobs[at]) == list(top)
        assert output.top_logprobs[at] == pytest.approx(top, abs=1e-4)
        assert output.named_logprobs[at] == pytest.approx({id_: logprobs[id_].item() for id_ in named}, abs=1e-4)
        assert output.entropies[at] == pytest.approx(torch.special.entr(logprobs.exp()).sum().item(), abs=1e-4)
    assert output.cumulative_logprob == pytest.approx(sum(output.logprobs))
    assert output.num_tokens == 6


@pytest.mark.parametrize(
    ("mode", "logprob", "rank"), [("raw", -1.4402, 2), ("tempered", -1.4402, 2), ("processed", 0, 1)]
)
def test_greedy_row_is_not_tempered_and_its_processed_logprob_is_0(device, mode, logprob, rank):
    sampler = make_sampler(4, device)
    request = add(sampler, temperature=0.5, top_k=1, bad_token_ids=[0], logprobs=0, logprobs_mode=mode)
    step(sampler, [request], [[2, 1, 0, -1]])
    assert request.outputs[0].top_logprobs == [{1: pytest.approx(logprob, abs=1e-4)}]
    assert request.outputs[0].ranks == [rank]


def test_ranks_and_top_logprobs_order_ties_by_id_and_leave_out_bans(device):
    sampler = make_sampler(5, device)
    request = add(sampler, allowed_token_ids=[3], logprobs=20)
    step(sampler, [request], [[0, 1, -INF, 0, 0]])
    assert (list(request.outputs[0].top_logprobs[0]), request.outputs[0].ranks) == ([1, 0, 3, 4], [3])


FIELDS = {
    "logprobs",
    "ranks",
    "top_logprobs",
    "cumulative_logprob",
    "named_logprobs",
    "entropies",
    "kept_sets",
    "score",
}
LOGPROB_FIELDS = {"logprobs", "ranks", "top_logprobs", "cumulative_logprob"}


@pytest.mark.parametrize(
    ("params", "given"),
    [
        ({}, set()),
        ({"logprobs": 0}, LOGPROB_FIELDS),
        ({"logprob_token_ids": [1]}, {*LOGPROB_FIELDS, "named_logprobs"}),
        ({"return_entropy": True}, {"entropies"}),
        ({"return_kept_ids": True}, {"kept_sets"}),
        ({"best_of": 2}, {"cumulative_logprob"}),
    ],
    ids=lambda value: str(sorted(value)),
)
def test_only_what_was_asked_for_is_given(device, params, given):
    sampler = make_sampler(4, device)
    request, neighbour = add(sampler, temperature=1, **params), add(sampler, logprobs=2, return_kept_ids=True)
    step(sampler, [request, neighbour], torch.zeros(request.num_rows + 1, 4))
    assert {name for name in FIELDS if getattr(request.outputs[0], name) is not None} == given
    assert request.prompt_logprobs is None


def test_scores_do_not_depend_on_what_neighbours_ask_for(device):
    row, sampler = random_logits(1, VOCAB), make_sampler(VOCAB, device)
    params = {"logprobs": 2, "logprob_token_ids": [7], "seed": 1, **SETTINGS}
    alone, among = add(sampler, **params), add(sampler, **params)
    for neighbour in ({}, {"logprobs": 30}, {"logprob_token_ids": range(50)}):
        step(sampler, [alone], row)
        step(sampler, [add(sampler, **neighbour), among], row.expand(2, -1))
    assert among.outputs[0].top_logprobs == alone.outputs[0].top_logprobs
    assert among.outputs[0].named_logprobs == alone.outputs[0].named_logprobs


def test_asking_for_scores_does_not_change_the_tokens(device):
    sampler = make_sampler(VOCAB, device)
    extras = (
        {},
        {"logprobs": 5},
        {"return_entropy": True, "logprobs_mode": "processed"},
        {"return_kept_ids": True},
    )
    requests = [add(sampler, top_p=0.9, seed=3, **extra) for extra in extras]
    for row in random_logits(8, VOCAB):
        step(sampler, requests, row.expand(4, -1))
    assert [tokens_of(request) for request in requests] == [tokens_of(requests[0])] * 4


def test_tokens_from_output_ids_have_no_scores(device):
    sampler = make_sampler(2, device)
    request = resume(sampler, output=[1], logprobs=1, return_kept_ids=True)
    step(sampler, [request], [[0, 0]])
    assert request.outputs[0].logprobs == pytest.approx([NAN, math.log(0.5)], nan_ok=True, abs=1e-5)
    assert request.outputs[0].kept_sets == [KeptSet([], 0), KeptSet([0], 1)]


def test_lists_that_were_read_are_the_callers_own(device):
    sampler = make_sampler(2, device)
    request = add(sampler, logprobs=1)
    step(sampler, [request], [[0, 1]])
    (output,) = request.outputs
    output.token_ids.clear()
    output.top_logprobs[0].clear()
    assert (output.token_ids, list(output.top_logprobs[0])) == ([1], [1])


@pytest.mark.parametrize(
    ("params", "limit", "expected"),
    [  # the probabilities are 0.1, 0.4, 0, 0.3 and 0.2
        ({"top_k": 2}, 8, KeptSet([1, 3], 2)),
        ({"top_p": 0.75}, 8, KeptSet([1, 3, 4], 3)),
        ({"min_p": 0.6}, 8, KeptSet([1, 3], 2)),
        ({"temperature": 1}, 8, KeptSet([1, 3, 4, 0], 4)),
        ({"temperature": 1, "bad_token_ids": [3], "logit_bias": {0: 5}}, 8, KeptSet([0, 1, 4], 3)),
        ({}, 8, KeptSet([1], 1)),
        ({"top_p": 0.75}, 3, KeptSet([1, 3, 4], 3)),
        ({"top_p": 0.75}, 2, KeptSet([1, 3], 3)),
        ({"top_p": 0.75}, 0, KeptSet([], 3)),
    ],
    ids=str,
)
def test_kept_set_lists_the_best_ids_with_the_true_count(device, params, limit, expected):
    sampler = make_sampler(5, device, max_kept_ids=limit)
    requests = [add(sampler), add(sampler, return_kept_ids=True, **params)]
    step(sampler, requests, torch.tensor([[0.1, 0.4, 0, 0.3, 0.2]] * 2).log())
    (kept,) = requests[1].outputs[0].kept_sets
    assert kept == expected
    assert kept.overflow == (expected.count > limit)


def test_kept_set_of_a_flat_row_overflows(device):
    sampler = make_sampler(10_000, device)
    request = add(sampler, top_p=0.5, return_kept_ids=True)
    step(sampler, [request], torch.zeros(1, 10_000))
    assert request.outputs[0].kept_sets == [KeptSet(list(range(256)), 5000)]


PROMPT = [3, 199, 0, 5, 5, 17]


@pytest.mark.parametrize("chunks", [[(0, 6)], [(0, 5)], [(2, 5), (0, 2), (5, 6)]], ids=str)
@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1), ("tempered", 1.6), ("processed", 1.6)])
def test_prompt_logprobs_in_any_chunks(device, chunks, mode, temperature):
    logits, sampler = random_logits(6, VOCAB), make_sampler(VOCAB, device)
    request = add(sampler, PROMPT, prompt_logprobs=2, logprobs_mode=mode, **SETTINGS)
    for start, end in chunks:
        sampler.score_prompt(request, logits[start:end].to(device), start=start)
    logprobs = (logits.double() / temperature).log_softmax(1)
    assert request.prompt_logprobs == pytest.approx(
        [NAN, *logprobs[range(5), PROMPT[1:]].tolist()], nan_ok=True, abs=1e-4
    )
    assert request.prompt_top_logprobs[0] == {}
    for row, token, top in zip(logprobs, PROMPT[1:], request.prompt_top_logprobs[1:], strict=False):
        assert top == pytest.approx({id_: row[id_].item() for id_ in [*row.topk(2).indices.tolist(), token]}, abs=1e-4)


def test_prompt_token_is_nan_where_its_row_is_bad_or_unseen(device):
    sampler = make_sampler(2, device)
    request = add(sampler, [0, 1, 1, 1, 1], prompt_logprobs=0)
    out = sampler.score_prompt(request, torch.tensor([[0, 0], [NAN, 0], [0, -INF]], device=device))
    assert request.prompt_logprobs == pytest.approx([NAN, math.log(0.5), NAN, -INF, NAN], nan_ok=True, abs=1e-5)
    assert out.ranks[0].item() == 2
    assert not request.finished


@pytest.mark.parametrize(
    ("prompt", "params", "rows", "start", "message"),
    [
        ([0, 1], {}, 1, 0, "prompt_logprobs, got None"),
        ([0, 1], {"prompt_logprobs": 1}, 3, 0, "logits has 3 rows from start=0"),
        ([0, 1], {"prompt_logprobs": 1}, 1, -1, "start must be in .*, got -1"),
        ([0, 4], {"prompt_logprobs": 1}, 1, 0, "prompt_ids holds id 4"),
        ([0, 1], {"prompt_logprobs": 10**9}, 1, 0, "prompt_logprobs .* 1000000000"),
    ],
)
def test_score_prompt_checks_a_request_that_was_never_added(device, prompt, params, rows, start, message):
    request = Request(prompt, SamplingParams(**params))
    with pytest.raises(ValueError, match=message):
        make_sampler(4, device).score_prompt(request, torch.zeros(rows, 4, device=device), start=start)


def test_score_prompt_needs_a_request():
    with pytest.raises(ValueError, match=r"request must be a Request, got \[0, 1\]"):
        make_sampler(4).score_prompt([0, 1], torch.zeros(1, 4))
