"""Pickling, copying and comparing settings, requests and samplers."""

import copy
import dataclasses
import operator
import pickle

import pytest
import torch

from tests.support import add, make_sampler, step
from trt_sampler import Request, SamplingParams

COPIERS = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}


@pytest.fixture(params=COPIERS)
def copied(request):
    return COPIERS[request.param]


def test_copied_settings_are_equal_and_hash_alike(copied):
    params = SamplingParams(top_k=3, logit_bias={1: 2, 3: -1}, stop_token_ids=[[1, 2]])
    assert {params: "found"}[copied(params)] == "found"
    assert copied(params).logit_bias == {1: 2, 3: -1}
    assert params != dataclasses.replace(params, logit_bias={1: 2})


def test_an_embedding_bias_equals_only_itself(copied):
    params = SamplingParams(embedding_bias=torch.ones(4))
    assert len({params, dataclasses.replace(params)}) == 1
    assert copied(params) != params != SamplingParams()


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda bias: operator.setitem(bias, -9, 1), id="setitem"),
        pytest.param(lambda bias: operator.ior(bias, {-9: 1}), id="ior"),
        pytest.param(lambda bias: bias.update({-9: 1}), id="update"),
        pytest.param(lambda bias: bias.setdefault(-9, 1), id="setdefault"),
        pytest.param(lambda bias: bias.clear(), id="clear"),
    ],
)
def test_logit_bias_cannot_change_once_it_is_checked(copied, write):
    params = copied(SamplingParams(logit_bias={1: 2}))
    with pytest.raises(TypeError, match="is read-only"):
        write(params.logit_bias)
    assert params.logit_bias == {1: 2}


@pytest.mark.parametrize("what", ["sampler", "request"])
def test_a_sampler_and_the_requests_in_it_are_not_copied(copied, what):
    sampler = make_sampler(4)
    request = add(sampler)
    with pytest.raises(TypeError, match="preempt it first"):
        copied({"sampler": sampler, "request": request}[what])


def test_a_copy_of_a_new_request_has_its_own_outputs(copied):
    sampler, first = make_sampler(2), Request([0])
    second = copied(first)
    sampler.add_request(first)
    sampler.add_request(second)
    step(sampler, [first, second], [[1, 0], [0, 1]])
    assert [request.outputs[0].token_ids for request in (first, second)] == [[0], [1]]


def test_a_shallow_copy_of_a_request_is_refused():
    with pytest.raises(TypeError, match="deepcopy"):
        copy.copy(Request([0]))
