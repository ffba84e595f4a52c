"""Long lists of ids take a quicker check, which must agree with the plain one."""

import re

import numpy as np
import pytest
import torch

from trt_sampler import Request
from trt_sampler.common import checks

LARGEST = 2**31 - 1


@pytest.mark.parametrize(
    "ids",
    [
        [],
        [0, LARGEST],
        range(3),
        [np.int8(1), 2],
        np.array([], np.float32),
        np.array([0, LARGEST], np.uint64),
        np.arange(6, dtype=">i4")[::2],
        torch.tensor([3, 4]),
        torch.tensor([3, 4], dtype=torch.uint8),
    ],
    ids=repr,
)
def test_ids_come_back_as_plain_ints(ids):
    request = Request(ids, output_ids=ids)
    for found in (request.prompt_ids, request.outputs[0].token_ids):
        assert [(type(id_), id_) for id_ in found] == [(int, int(id_)) for id_ in ids]


@pytest.mark.parametrize("name", ["prompt_ids", "output_ids"])
@pytest.mark.parametrize(
    "ids",
    [
        [1, -1],
        [LARGEST + 1],
        [2**32],
        [True],
        [1.0],
        b"12",
        np.array([-1]),
        np.array([2**32]),
        np.array([True]),
        np.array([[1]]),
        np.array(1),
        np.ma.array([1, 2], mask=[0, 1]),
        torch.tensor([1.0]),
        torch.tensor([1, -1]),
    ],
    ids=repr,
)
def test_bad_ids_get_the_plain_check_s_message(name, ids):
    with pytest.raises(ValueError, match=name) as plain:
        checks.integers(name, ids)
    with pytest.raises(plain.type, match=re.escape(str(plain.value))):
        Request(**{"prompt_ids": [0], name: ids})


def test_a_prompt_of_text_is_told_to_tokenise():
    with pytest.raises(TypeError, match="prompt_ids must be a list of token ids, so tokenise"):
        Request("Hello")


def test_a_request_keeps_a_copy_of_an_array():
    ids = np.array([1, 2], np.int32)
    request = Request(ids, output_ids=ids)
    ids[0] = 9
    assert request.prompt_ids == request.outputs[0].token_ids == [1, 2]
