"""Kinds of fault that other samplers have shipped, each on a small input with its exact result."""

import pytest
import torch

from tests.sampler.helpers import (
    INF,
    NAN,
    SMALL_RECORDS,
    assert_probs,
    capture,
    count_draws,
    draw_steps,
    final_probs,
    ints,
    resume,
    step_inputs,
    tokens_of,
)
from tests.statistics import assert_follows
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason, StepInputs

FALLING, RISING = [2.0, 1.0, 0.0, -1.0], [-1.0, 0.0, 1.0, 2.0]
FIRST_TWO, LAST_TWO = [0.7311, 0.2689, 0, 0], [0, 0, 0.2689, 0.7311]
HALF_PRECISION = torch.tensor([16, 16, 15, -4], dtype=torch.float16)
LARGE_VOCAB = 131072

WITHOUT_BOUNDARY_TIES = {
    "top-k and top-p, falling": (FALLING, {"top_k": 2, "top_p": 0.9}, FIRST_TWO),
    "top-k and top-p, rising": (RISING, {"top_k": 2, "top_p": 0.9}, LAST_TWO),
    "top-p beside -inf": ([1.0, -INF, 3.0, 2.0], {"top_p": 0.9}, [0, 0, 0.7311, 0.2689]),
    "one allowed end token": ([1.0, 0.0, 2.0, 0.5], {"allowed_token_ids": [3]}, [0, 0, 0, 1]),
    "T=1e-12": (HALF_PRECISION, {"temperature": 1e-12}, [1, 0, 0, 0]),
    "T=9e-5": (HALF_PRECISION, {"temperature": 9e-5}, [1, 0, 0, 0]),
    "T=1e-4": (HALF_PRECISION, {"temperature": 1e-4}, [0.5, 0.5, 0, 0]),
    "T=2e-4": (HALF_PRECISION, {"temperature": 2e-4}, [0.5, 0.5, 0, 0]),
    "tiny top-p keeps one": ([0.0, 2.0, 1.0, -1.0], {"top_p": 1e-9}, [0, 1, 0, 0]),
    "top-p follows top-k": (FALLING, {"top_k": 2, "top_p": 0.7}, [1, 0, 0, 0]),
}
WITH_BOUNDARY_TIES = {
    "top-p met exactly": ([0.0] * 4, {"top_p": 0.5}, [0.5, 0.5, 0, 0]),
    "top-p just missed": ([0.0] * 4, {"top_p": 0.51}, [0.3333, 0.3333, 0.3333, 0]),
    "top-p that fp32 rounds up": ([0.0] * 10, {"top_p": 0.3}, [0.3333] * 3 + [0] * 7),
    "top-k among ties": ([1.0, 3.0, 2.0, 2.0, 2.0, 0.0], {"top_k": 2}, [0, 0.7311, 0.2689, 0, 0, 0]),
}
ROWS = WITHOUT_BOUNDARY_TIES | WITH_BOUNDARY_TIES


def assert_columns_follow(tokens, expected):
    for column, probs in zip(tokens.T, expected, strict=True):
        assert_follows(column.bincount(minlength=len(probs)), probs)


@pytest.mark.parametrize("name", ROWS)
def test_row_has_its_exact_distribution(device, name):
    row, params, expected = ROWS[name]
    assert_probs(final_probs(device, row, **params), expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "auto") for name in ROWS), *((name, "flashinfer") for name in WITHOUT_BOUNDARY_TIES)],
)
def test_row_is_drawn_from_that_distribution(device, name, backend):
    row, params, expected = ROWS[name]
    steps = 4 if device == "cpu" else 50
    assert_follows(count_draws(device, backend, torch.as_tensor(row), 50, steps, **params), expected)


@pytest.mark.parametrize(("temperature", "first", "last"), [(1.0, {0, 1}, {2, 3}), (0.0, {0}, {3})])
def test_nan_rows_fail_alone_and_the_next_step_runs(device, backend, temperature, first, last):
    sampler = make_sampler(4, device, backend=backend)
    a, b, c, d = requests = [add(sampler, temperature=temperature, top_k=2, top_p=0.9) for _ in range(4)]
    state = step(sampler, requests, [FALLING, [NAN] * 4, [0, NAN, 3, 1], RISING])
    assert state.new_tokens.tolist() == [*tokens_of(a), 0, 0, *tokens_of(d)]
    for bad in (b, c):
        assert (tokens_of(bad), bad.outputs[0].finish_reason) == ([], FinishReason.ERROR)
        assert "NaN" in bad.error
    for _ in range(59):
        step(sampler, [a, d], [FALLING, RISING])
    assert (set(tokens_of(a)), set(tokens_of(d))) == (first, last)
    assert len(tokens_of(a)) == len(tokens_of(d)) == 60


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_row_with_nothing_left_fails_and_does_not_emit_token_0(device, backend, temperature):
    sampler = make_sampler(4, device, backend=backend)
    common = {"temperature": temperature, "end_id": 3}
    requests = [
        add(sampler, allowed_token_ids=[2], bad_token_ids=[2], **common),
        add(sampler, allowed_token_ids=[3], min_tokens=2, bad_token_ids=[3], **common),
        add(sampler, allowed_token_ids=[3], **common),
    ]
    step(sampler, requests, [[1, 0, 2, 0.5]] * 3)
    assert [(tokens_of(r), r.outputs[0].finish_reason) for r in requests] == [
        ([], FinishReason.ERROR),
        ([], FinishReason.ERROR),
        ([3], FinishReason.END_ID),
    ]
    assert "nothing is left" in requests[0].error


def test_greedy_row_beside_a_sampled_one(device, backend):
    sampler = make_sampler(4, device, backend=backend)
    requests = [add(sampler, temperature=0), add(sampler, temperature=1, top_p=0.9)]
    batch = step_inputs(sampler, requests, torch.tensor([[1, -INF, 3, 2]] * 2, device=device))
    assert_columns_follow(draw_steps(sampler, batch, 120), [[0, 0, 1, 0], [0, 0, 0.7311, 0.2689]])


def test_row_stride_is_honoured_and_the_storage_untouched(device, backend):
    values = [[3.0, 2, 1, 0, 9, 9], [0, 1, 2, 3, 9, 9]]
    storage = torch.tensor(values, device=device)
    sampler = make_sampler(4, device, backend=backend)
    batch = step_inputs(sampler, [add(sampler, top_k=2), add(sampler, top_k=2)], storage[:, :4])
    assert_columns_follow(draw_steps(sampler, batch, 120), [FIRST_TWO, LAST_TWO])
    assert storage.tolist() == values


def test_top_p_of_1_keeps_tokens_below_the_rounding_of_fp32(device):
    probs = final_probs(device, [0.0, -20.0, -20.0, -20.0], top_p=1)
    assert probs.tolist() == pytest.approx([1, 2.061e-9, 2.061e-9, 2.061e-9], rel=1e-3, abs=0)


@pytest.mark.parametrize("size", [1, 8, 64])
def test_top_k_breaks_ties_alike_at_every_batch_size(device, size):
    sampler = make_sampler(6, device)
    requests = [add(sampler, top_k=2, return_kept_ids=True) for _ in range(size)]
    step(sampler, requests, [[1, 3, 2, 2, 2, 0]] * size)
    assert [request.outputs[0].kept_sets[0].ids for request in requests] == [[1, 2]] * size


def test_all_stages_act_in_order(device):
    probs = final_probs(
        device,
        [2, 0.75, 0.5, -1, 0.25, 3],
        prompt=[0],
        output=[2],
        logit_bias={2: 3},
        repetition_penalty=2,
        presence_penalty=0.25,
        frequency_penalty=0.25,
        bad_token_ids=[5],
        temperature=0.5,
        min_p=0.2,
        top_k=4,
        top_p=0.8,
    )
    assert_probs(probs, [0.3775, 0, 0.6225, 0, 0, 0])


def test_reordered_rows_keep_their_own_settings(device, backend):
    sampler = make_sampler(4, device, backend=backend)
    narrow, wide, also_wide = (resume(sampler, top_k=k) for k in (1, 3, 3))
    logits = torch.tensor([FALLING, RISING], device=device)
    batch = step_inputs(sampler, [wide, narrow, also_wide], logits, logits_rows=ints([1, 0, 1], device))
    three = [0, 0.0900, 0.2447, 0.6652]
    assert_columns_follow(draw_steps(sampler, batch, 120), [three, [1, 0, 0, 0], three])


@pytest.mark.parametrize("field", ["slots", "logits_rows"])
def test_int64_indices_are_refused_and_not_misread(device, field):
    sampler = make_sampler(4, device)
    indices = {"slots": ints([1, 0, 2], device), "logits_rows": ints([1, 0, 1], device)}
    indices[field] = indices[field].long()
    with pytest.raises(ValueError, match=f"{field} must have dtype torch.int32, got torch.int64"):
        sampler.step(StepInputs(logits=torch.zeros(2, 4, device=device), **indices), sampler.make_outputs(3))


def seeded_tokens(device, backend, seeds):
    sampler = make_sampler(8, device, backend=backend)
    requests = [add(sampler, temperature=1, seed=seed) for seed in seeds]
    return draw_steps(sampler, step_inputs(sampler, requests, torch.zeros(len(seeds), 8, device=device)), 16).T.tolist()


@pytest.mark.parametrize("seeds", [[7, 1, 2, 3], [1, 2, 3, 7], [7, 7, 7, 7]], ids=str)
def test_seeded_tokens_do_not_depend_on_the_place_in_the_batch(device, backend, seeds):
    together = seeded_tokens(device, backend, seeds)
    assert together == [seeded_tokens("cpu", "auto", [seed])[0] for seed in seeds]
    assert len(set(map(tuple, together))) == len(set(seeds))


def test_bias_reaches_its_own_requests_rows(device, backend):
    sampler = make_sampler(4, device, backend=backend)
    requests = [add(sampler, temperature=0, n=3), add(sampler, temperature=0, n=2, logit_bias={3: 5})]
    assert step(sampler, requests, [FALLING] * 5).new_tokens.tolist() == [0, 0, 0, 3, 3]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("raw", [-0.4402, -1.4402, -2.4402, -3.4402]), ("processed", [-0.1269, -2.1269, -INF, -INF])],
)
def test_each_logprobs_mode_has_its_own_figures(device, backend, mode, expected):
    sampler = make_sampler(4, device, backend=backend)
    request = add(sampler, temperature=0.5, top_k=2, logprobs=4, logprobs_mode=mode)
    step(sampler, [request], [FALLING])
    assert request.outputs[0].top_logprobs[0] == pytest.approx(dict(enumerate(expected)), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [None, 7])
def test_graph_draws_anew_on_each_replay(backend, seed):
    sampler = make_sampler(4, "cuda", backend=backend, max_seq_len=1001)
    logits = torch.zeros(1, 4, device="cuda")
    out = sampler.make_outputs(1)
    batch = step_inputs(sampler, [add(sampler, temperature=1, seed=seed)], logits)
    graph = capture(sampler, batch, out)
    tokens = []
    for _ in range(1000):
        graph.replay()
        tokens += out.new_tokens.tolist()
    assert [tokens.count(token) for token in range(4)] == pytest.approx([250] * 4, abs=68)
    if seed is not None:
        eager = step_inputs(sampler, [add(sampler, temperature=1, seed=seed)], logits)
        assert tokens == draw_steps(sampler, eager, 1000)[:, 0].tolist()


@pytest.fixture(scope="module")
def more_than_2_to_the_32_logits():
    rows = torch.arange(32769, device="cuda")
    logits = torch.zeros(len(rows), LARGE_VOCAB, dtype=torch.float16, device="cuda")
    logits[rows, rows % 1000 + 1] = 10
    return logits


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": 1, "top_k": 1}], ids=str)
def test_row_offsets_do_not_wrap(more_than_2_to_the_32_logits, params):
    size = len(more_than_2_to_the_32_logits)
    sampler = make_sampler(LARGE_VOCAB, "cuda", max_num_sequences=size, **SMALL_RECORDS)
    batch = step_inputs(sampler, [add(sampler, n=size, **params)], more_than_2_to_the_32_logits)
    (tokens,) = draw_steps(sampler, batch, 1)
    assert tokens[[0, 16383, 16384, 32768]].tolist() == [1, 384, 385, 769]
    assert torch.equal(tokens, torch.arange(size) % 1000 + 1)


@pytest.mark.gpu
def test_offsets_of_chosen_sampled_rows_do_not_wrap(more_than_2_to_the_32_logits, backend):
    sampler = make_sampler(LARGE_VOCAB, "cuda", backend=backend)
    requests = [add(sampler, temperature=0.2, top_k=2) for _ in range(4)]
    rows = ints([0, 16383, 16384, 32768], "cuda")
    batch = step_inputs(sampler, requests, more_than_2_to_the_32_logits, logits_rows=rows)
    assert draw_steps(sampler, batch, 1).tolist() == [[1, 384, 385, 769]]


@pytest.mark.gpu
def test_noise_is_fine_enough_to_reach_the_tail(backend):
    row = torch.full((1 + LARGE_VOCAB,), -21.0)
    row[0] = 0
    counts = count_draws("cuda", backend, row, samples=1000, steps=1000)
    assert 50 <= counts[1:].sum() <= 149  # 99.4 are due, with a standard deviation of 10


@pytest.mark.gpu
def test_sums_do_not_drift_from_call_to_call():
    row = -(7919 * torch.arange(LARGE_VOCAB, device="cuda") % LARGE_VOCAB).float() / 16
    sampler = make_sampler(LARGE_VOCAB, "cuda", max_num_sequences=192, max_logprobs=51)
    request = add(sampler, top_k=50, n=192, logprobs=51, logprobs_mode="processed")
    batch, out = step_inputs(sampler, [request], row.repeat(192, 1)), sampler.make_outputs(192)
    ids, logprobs = [], []
    for _ in range(100):
        sampler.step(batch, out)
        ids.append(out.top_ids.clone())
        logprobs.append(out.top_logprobs.clone())
    ids, logprobs = torch.cat(ids), torch.cat(logprobs)
    assert (ids == ids[0]).all()
    assert (logprobs == logprobs[0]).all()
    assert ids[0, [0, 1, 2, 49]].tolist() == [0, 53263, 106526, 119519]
    probs = logprobs[0, [0, 1, 2, 49, 50]].exp().tolist()
    assert probs == pytest.approx([0.06337, 0.05953, 0.05592, 0.002964, 0], rel=2e-4, abs=0)
