"""Bias, penalties, bans and filters, where transformers has no processor or another rule."""

import math

import numpy as np
import pytest
import torch

from tests.sampler.helpers import INF, NAN, allow, assert_probs, emit, final_probs, random_logits, resume, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason

ROW = [2.0, -1.0, 0.5, 1.0, -0.5]


def softmax(values):
    return torch.as_tensor(values, dtype=torch.float64).softmax(0)


@pytest.mark.parametrize(
    ("params", "adjusted"),
    [  # after the prompt [0, 1, 1] and the output [3, 3, 3, 4]
        ({"presence_penalty": 0.5}, [2, -1, 0.5, 0.5, -1]),
        ({"frequency_penalty": 0.25}, [2, -1, 0.5, 0.25, -0.75]),
        ({"presence_penalty": -1, "frequency_penalty": -0.5}, [2, -1, 0.5, 3.5, 1]),
        ({"repetition_penalty": 2}, [1, -2, 0.5, 0.5, -1]),
        ({"repetition_penalty": 2, "presence_penalty": 1}, [1, -2, 0.5, -0.5, -2]),
        ({"frequency_penalty": 0.25, "prompt_ignore_length": 0}, [1.75, -1.5, 0.5, 0.25, -0.75]),
        ({"frequency_penalty": 0.25, "prompt_ignore_length": 2}, [2, -1.25, 0.5, 0.25, -0.75]),
        ({"repetition_penalty": 2, "presence_penalty": 1, "prompt_ignore_length": 1}, [2, -3, 0.5, -0.5, -2]),
        ({"repetition_penalty": 2, "prompt_ignore_length": 99}, [2, -1, 0.5, 0.5, -1]),
        ({"repetition_penalty": 2, "logit_bias": {1: 3, 3: -2}}, [1, 1, 0.5, -2, -1]),
        ({"logit_bias": {0: -INF, 2: -1e300}}, [-INF, -1, -INF, 1, -0.5]),
        ({"logit_bias": {0: 100}, "bad_token_ids": [0]}, [-INF, -1, 0.5, 1, -0.5]),
        ({"bad_token_ids": [1, 2]}, [2, -INF, -INF, 1, -0.5]),
        ({"bad_token_ids": [[1, 2]]}, ROW),
        ({"bad_token_ids": [[4, 2], 0]}, [-INF, -1, -INF, 1, -0.5]),
        ({"bad_token_ids": [[0, 1, 1, 3, 3, 3, 4, 2]]}, [2, -1, -INF, 1, -0.5]),
        ({"bad_token_ids": [[0, 0, 1, 1, 3, 3, 3, 4, 2]]}, ROW),
        ({"stop_token_ids": [[4, 2], [3, 1], 0], "min_tokens": 5}, [-INF, -1, -INF, 1, -0.5]),
        ({"stop_token_ids": [[1, 3, 3, 3, 4, 2]], "min_tokens": 5}, ROW),
        ({"end_id": 0, "ignore_eos": True, "min_tokens": 5}, ROW),
    ],
    ids=str,
)
def test_logits_are_adjusted(device, params, adjusted):
    assert_probs(final_probs(device, ROW, [0, 1, 1], [3, 3, 3, 4], **params), softmax(adjusted), 1e-6)


def test_penalties_count_the_tokens_that_steps_emit(device):
    sampler = make_sampler(3, device)
    request = add(sampler, [2], frequency_penalty=1.0, max_tokens=6)
    while not request.finished:
        step(sampler, [request], [[2.25, 0.5, 0]])
    assert tokens_of(request) == [0, 0, 1, 0, 2, 1]


def test_penalties_cover_a_long_history(device):
    history = torch.randint(2000, (6000,), generator=torch.Generator().manual_seed(0))
    row = random_logits(2000)
    sampler = make_sampler(2000, device, max_seq_len=8192)
    request = resume(
        sampler,
        history[:1000],
        history[1000:],
        top_k=20,
        frequency_penalty=0.3,
        logprobs=20,
        logprobs_mode="processed",
    )
    step(sampler, [request], row[None])
    values, ids = (row - 0.3 * history[1000:].bincount(minlength=2000)).topk(20)
    expected = dict(zip(ids.tolist(), values.log_softmax(0).tolist(), strict=True))
    assert request.outputs[0].top_logprobs[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "place",
    [
        lambda bias, device: bias.to(device),
        lambda bias, device: bias,
        lambda bias, device: bias.to(device, torch.bfloat16),
        lambda bias, device: bias.to(device).repeat_interleave(2)[::2],
        lambda bias, device: torch.cat([bias[:1], bias]).to(device)[1:],
    ],
    ids=["on the device", "on the host", "bf16", "strided", "unaligned"],
)
def test_embedding_bias_adds_to_logit_bias_before_penalties(device, place):
    row, bias = random_logits(70), (torch.arange(70.0) - 35) / 16
    bias[9] = -INF
    adjusted = row + bias
    adjusted[4] += 20
    adjusted[4] /= 4
    probs = final_probs(device, row, [4], embedding_bias=place(bias, device), logit_bias={4: 20}, repetition_penalty=4)
    assert_probs(probs, softmax(adjusted), 1e-5)


def test_embedding_bias_is_held_by_address(device):
    bias = torch.tensor([0.0, 5, 0], device=device)
    sampler = make_sampler(3, device)
    request = add(sampler, embedding_bias=bias)
    step(sampler, [request], [[0, 0, 0]])
    bias[2] = 6
    step(sampler, [request], [[0, 0, 0]])
    assert tokens_of(request) == [1, 2]


@pytest.mark.parametrize("where", ["host", "device"])
def test_bitmask_bans_the_tokens_whose_bits_are_clear(device, where):
    row, allowed = random_logits(70), [0, 31, 32, 63, 69]
    bitmask = allow([[*allowed, 5, 70, 95]], 128)  # wider than the vocabulary, with bits set past its end
    probs = final_probs(device, row, bitmask=bitmask.to(device if where == "device" else "cpu"), bad_token_ids=[5])
    expected = np.zeros(70)
    expected[allowed] = softmax(row[allowed])
    assert_probs(probs, expected, 1e-5)


def test_bitmask_holds_for_its_own_row_and_step(device, backend):
    sampler = make_sampler(40, device, backend=backend)
    requests = [add(sampler, temperature=0.01) for _ in range(3)]
    logits = torch.arange(40.0).expand(3, -1)
    step(sampler, requests, logits, bitmask=allow([[3, 33], range(64), []], 40))
    step(sampler, requests[:2], logits[:2])
    assert [tokens_of(request) for request in requests] == [[33, 39], [39, 39], []]
    assert requests[2].outputs[0].finish_reason is FinishReason.ERROR


def test_ngram_ban_sees_the_tokens_that_steps_emit(device):
    assert emit(device, [1, 2, 1, 2, 0, 1], no_repeat_ngram_size=2).token_ids == [1, 2, 1, 7, 0, 7]


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 0}, {"temperature": 9.9e-5}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_greedy_takes_the_lowest_id_among_equal_maxima(device, backend, params):
    sampler = make_sampler(100, device, backend=backend)
    requests = [add(sampler, **params) for _ in range(16)]
    logits = torch.zeros(16, 100)
    logits[:, [37, 38, 99]] = 1
    assert step(sampler, requests, logits).new_tokens.tolist() == [37] * 16
    assert requests[0].params.greedy


@pytest.mark.parametrize(
    "params",
    [{"top_k": 0}, {"top_k": -1}, {"top_k": 5}, {"top_k": 2**40}, {"top_p": 1}, {"min_p": 0}],
    ids=str,
)
def test_neutral_filter_keeps_everything_at_temperature_1(device, params):
    assert_probs(final_probs(device, ROW, temperature=None, **params), softmax(ROW), 1e-6)


def test_min_p_acts_before_top_p(device):
    row = [math.log(p) for p in (0.5, 0.25, 0.15, 0.1)]  # the other order would keep two tokens
    assert_probs(final_probs(device, row, min_p=0.4, top_p=0.6), [1, 0, 0, 0])


def test_zero_and_negative_zero_tie(device):
    assert_probs(final_probs(device, [-0.0, -0.0, 0.0, 0.0], top_k=2), [0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    ("prompt", "output", "params", "kept"),
    [
        ([0], [], {}, 58),
        ([0], [1], {}, 29),
        ([0], [1, 1], {}, 15),
        ([0], [1, 1], {"top_p": None, "top_p_decay": 0.9}, 52),
        ([0], [1, 1, 1], {"top_p_min": 0.2}, 13),
        ([0], [1], {"top_p_min": 0.99}, 58),
        ([0], [1] * 120, {}, 1),
        ([0], [1, 1, 7], {"top_p_reset_ids": 7}, 58),
        ([0], [7, 1, 8, 1], {"top_p_reset_ids": [7, 8]}, 29),
        ([1, 7, 1], [1], {"top_p_reset_ids": 7}, 29),
    ],
)
def test_top_p_decays_with_each_token_since_the_last_reset(device, prompt, output, params, kept):
    probs = final_probs(device, [0.0] * 64, prompt, output, **{"top_p": 0.9, "top_p_decay": 0.5, **params})
    assert np.flatnonzero(probs).tolist() == list(range(kept))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("padding", [9.0, NAN, INF])
def test_columns_past_the_vocabulary_do_not_exist(device, backend, dtype, padding):
    sampler = make_sampler(3, device, backend=backend)
    requests = [add(sampler, logprobs=5), add(sampler, temperature=0.01)]
    state = step(sampler, requests, torch.tensor([[0, 1, 0, padding, padding]] * 2, dtype=dtype))
    assert state.new_tokens.tolist() == [1, 1]
    assert requests[0].outputs[0].top_logprobs == [pytest.approx({1: -0.5514, 0: -1.5514, 2: -1.5514}, abs=1e-4)]


@pytest.mark.parametrize(
    ("row", "params", "message"),
    [
        ([0, INF, 1], {}, "the logits hold a NaN or +inf"),
        ([0, NAN, 1], {"bad_token_ids": [1]}, "the logits hold a NaN or +inf"),
        ([0, NAN, 1], {"allowed_token_ids": [0]}, "the logits hold a NaN or +inf"),
        ([-INF] * 3, {}, "nothing is left"),
        ([0, 3e38, 1], {"logit_bias": {1: 3e38}}, "after processors, bias and penalties"),
        ([1e20, 0, 1], {"repetition_penalty": 1e-30}, "after processors, bias and penalties"),
        ([0, 0, 1], {"embedding_bias": torch.tensor([0, NAN, 0])}, "after processors, bias and penalties"),
    ],
    ids=str,
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_bad_row_ends_its_sequence_and_keeps_the_earlier_tokens(device, backend, row, params, message, temperature):
    sampler = make_sampler(3, device, backend=backend)
    bad, good = resume(sampler, output=[2], temperature=temperature, **params), add(sampler)
    assert step(sampler, [bad, good], [row, [0, 1, 0]]).new_tokens.tolist() == [0, 1]
    assert (tokens_of(bad), bad.outputs[0].finish_reason, bad.slots) == ([2], FinishReason.ERROR, ())
    assert message in bad.error
    assert (good.finished, good.error) == (False, None)
