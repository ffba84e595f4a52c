import sys

import pytest
import torch

from tests.ops.helpers import INF, NAN, assert_drawn_from, assert_rows
from trt_sampler import sampling_utils as ops


@pytest.fixture(autouse=True)
def without_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)


def test_greedy_takes_the_lowest_best_id(device):
    logits = torch.tensor([[1, 3, 3], [-INF, -INF, 0], [0, 1, NAN], [0, INF, 1]], device=device)
    tokens, probs = ops.greedy_search_sampling_batch(logits)
    assert tokens.tolist() == [1, 2, -1, -1]
    assert probs.tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert ops.greedy_search_sampling_batch(logits, return_probs=False)[1] is None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.6439, 0.2369, 0.0871, 0.0321]),
        ({"top_k": None, "top_p": 0.9}, [0.6652, 0.2447, 0.0900, 0]),
        ({"temperature": 0.5, "top_k": 2, "top_p": 1}, [0.8808, 0.1192, 0, 0]),
    ],
)
def test_tokens_come_from_the_returned_probs(device, settings, expected):
    logits = torch.tensor([2.0, 1, 0, -1], device=device).expand(8000, 4)
    generator = torch.Generator(device).manual_seed(0)
    tokens, probs = ops.top_k_top_p_sampling_batch(logits, generator=generator, **settings)
    assert_rows(probs[:1], [expected])
    assert_drawn_from(tokens, expected)


def test_a_bad_row_draws_minus_one(device):
    logits = torch.tensor([[0, NAN], [0, INF], [-INF, -INF], [-INF, 0]], device=device)
    assert ops.top_k_top_p_sampling_batch(logits, top_k=2, top_p=0.9)[0].tolist() == [-1, -1, -1, 1]


def test_sanitize_top_k(device):
    top_k = torch.tensor([-1, 0, 1, 7, 8, 1 << 40], device=device)
    sanitized = ops.sanitize_top_k(top_k, 7)
    assert (sanitized.tolist(), sanitized.dtype) == ([7, 7, 1, 7, 7, 7], torch.int32)
    assert top_k[0] == -1


def test_temperature_spares_greedy_rows_and_never_overflows(device):
    logits = torch.tensor([[16, 15, -INF]] * 4, dtype=torch.float16, device=device)
    temperature = torch.tensor([2, 0, 9e-5, 2**-12], device=device)
    assert ops.safely_apply_temperature_inplace(logits, temperature) is logits
    assert logits.tolist() == [[8, 7.5, -INF], [16, 15, -INF], [16, 15, -INF], [0, -4096, -INF]]
