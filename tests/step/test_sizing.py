"""What settings need of `Args`, held to what `add_request` takes."""

import pytest
import torch

from tests.support import make_sampler
from trt_sampler import Request, SamplingParams
from trt_sampler.explain import explain
from trt_sampler.step.sizing import list_limits, list_needs

PARAMS = SamplingParams(
    top_p=0.9,
    top_p_reset_ids=[1, 2],
    end_id=3,
    stop_token_ids=[4, [5, 6]],
    bad_token_ids=[7, [8, 9, 10], [11]],
    logit_bias={1: 1.0, 2: 2.0},
    logprobs=1,
    prompt_logprobs=4,
    logprob_token_ids=[0],
)
NEEDS = {
    "max_logit_bias": 2,
    "max_stop_words": 5,
    "max_bad_words": 3,
    "max_word_tokens": 5,
    "max_logprobs": 4,
    "max_logprob_token_ids": 1,
}


def test_the_needs_are_enough():
    assert list_needs(PARAMS) == NEEDS
    request = Request([0], PARAMS)
    make_sampler(12, **NEEDS).add_request(request)
    assert request.slots


@pytest.mark.parametrize("name", NEEDS)
def test_one_less_than_a_need_is_refused(name):
    with pytest.raises(ValueError, match=f"Args.{name}={NEEDS[name] - 1}"):
        make_sampler(12, **NEEDS | {name: NEEDS[name] - 1}).add_request(Request([0], PARAMS))


def test_limits_serve_the_largest_need_and_stay_in_range():
    limits = list_limits([SamplingParams(logprobs=10**6), SamplingParams(bad_token_ids=range(600)), PARAMS])
    assert (limits["max_logprobs"], limits["max_bad_words"]) == (2048, 512 + 600)


def test_explain_takes_lists_past_the_default_limits():
    params = SamplingParams(logit_bias=dict.fromkeys(range(1500), 1.0), bad_token_ids=range(600))
    assert explain(torch.zeros(2000), [0], params).drawn == 600
