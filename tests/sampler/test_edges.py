"""Settings at the edges of their ranges, and settings that meet."""

import math

import numpy as np
import pytest
import torch

from tests.sampler.helpers import allow, assert_probs, emit, final_probs, run_alone, tokens_of
from tests.support import add, make_sampler, step, toy_model
from trt_sampler import FinishReason, SamplingParams, TorchSampler

ROW = np.log([0.4, 0.3, 0.2, 0.1]).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_k": 3, "top_p": 0.75, "top_p_base": "top_k"}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_k": 3, "top_p": 0.75, "top_p_base": "row"}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 2, "top_p": 0.95, "top_p_base": "row"}, [4 / 7, 3 / 7, 0, 0]),
        ({"min_p": 0.6, "top_p": 0.5}, [1, 0, 0, 0]),
        ({"min_p": 0.6, "top_p": 0.5, "top_p_base": "top_k"}, [4 / 7, 3 / 7, 0, 0]),
        ({"min_p": 0.6, "top_k": 3, "top_p": 0.42, "top_p_base": "top_k"}, [1, 0, 0, 0]),
        ({"min_p": 0.6, "top_k": 3, "top_p": 0.42, "top_p_base": "row"}, [4 / 7, 3 / 7, 0, 0]),
    ],
    ids=str,
)
def test_top_p_takes_its_share_of_its_base(device, settings, expected):
    assert_probs(final_probs(device, ROW, **settings), expected)


def test_a_min_p_too_small_for_fp32_still_filters(device):
    assert_probs(final_probs(device, [0.0, -200.0], min_p=1e-46), [1, 0])


@pytest.mark.parametrize("settings", [{"top_p": 1e-46}, {"min_p": 1 - 1e-9}], ids=str)
def test_a_filter_that_fp32_rounds_to_greedy_keeps_tempered_logprobs(device, settings):
    sampler = make_sampler(2, device)
    request = add(sampler, temperature=0.5, logprobs=0, logprobs_mode="tempered", **settings)
    step(sampler, [request], [[1.0, 0.0]])
    assert request.outputs[0].logprobs == pytest.approx([-math.log1p(math.exp(-2))], abs=1e-5)


def test_min_tokens_yields_where_it_alone_leaves_nothing(device):
    sampler = make_sampler(8, device)
    requests = [add(sampler, end_id=3, min_tokens=12), add(sampler, end_id=3, min_tokens=12, bad_token_ids=[3])]
    step(sampler, requests, torch.zeros(2, 8), bitmask=allow([[3], [3]], 8))
    assert (tokens_of(requests[0]), requests[0].outputs[0].finish_reason) == ([3], FinishReason.END_ID)
    assert requests[1].outputs[0].finish_reason is FinishReason.ERROR


def test_min_tokens_bans_more_ids_than_those_that_end(device):
    assert emit(device, [2, 2, 2], min_tokens=2, min_tokens_banned_ids=[2], max_tokens=3).token_ids == [7, 7, 2]


def test_no_tokens_may_be_asked_for(device):
    sampler = make_sampler(4, device)
    request = add(sampler, [0, 1], max_tokens=0, prompt_logprobs=0)
    sampler.score_prompt(request, torch.tensor([ROW, ROW], device=device))
    assert (tokens_of(request), request.outputs[0].finish_reason) == ([], FinishReason.LENGTH)
    assert request.prompt_logprobs[1] == pytest.approx(ROW[1], abs=1e-5)
    assert sampler.num_free_slots == sampler.args.max_num_sequences


def test_a_large_length_penalty_is_taken_unless_its_scores_would_overflow(device):
    sampler = make_sampler(4, device, max_beam_width=2)
    request = add(sampler, use_beam_search=True, n=2, length_penalty=10, max_tokens=2)
    for _ in range(2):
        step(sampler, [request], [ROW] * request.num_rows)
    assert request.outputs[0].score == pytest.approx(2 * ROW[0] / 2**10)
    with pytest.raises(ValueError, match="length_penalty"):
        add(sampler, use_beam_search=True, n=2, length_penalty=100)


def test_numpys_true_is_true():
    assert SamplingParams(use_beam_search=True, early_stopping=np.True_).early_stopping is True


@pytest.mark.parametrize(
    "settings", [{"temperature": 1.0, "return_kept_ids": True}, {"use_beam_search": True}], ids=str
)
def test_since_gives_the_same_attributes_from_a_token_on(settings):
    (whole,) = run_alone("cpu", toy_model(9), 9, max_tokens=5, logprobs=2, logprob_token_ids=[1], **settings).outputs
    for start in (0, 3, 5, 9):
        part = whole.since(start)
        for name in ("token_ids", "logprobs", "ranks", "top_logprobs", "named_logprobs", "entropies", "kept_sets"):
            assert getattr(part, name) == (getattr(whole, name) and getattr(whole, name)[start:])
        assert (part.num_tokens, part.finish_reason) == (max(5 - start, 0), FinishReason.LENGTH)
    assert whole.since(1).since(2).token_ids == whole.token_ids[3:]
    with pytest.raises(ValueError, match="start"):
        whole.since(-1)


def test_args_too_large_for_the_device_are_named(mocker):
    mocker.patch("trt_sampler.sampler.core.SlotTable", side_effect=torch.OutOfMemoryError("Tried to allocate"))
    with pytest.raises(torch.OutOfMemoryError, match=r"max_num_sequences=64 and max_seq_len=128.*Tried to allocate"):
        make_sampler(8)


def test_a_table_of_offsets_is_refused_with_the_hint_to_add_arange():
    with pytest.raises(ValueError, match="arange"):
        TorchSampler(TorchSampler.Args(vocab_size=8, device="cpu"), draft_to_target=[0, 0, 1, 1])
