import sys

import pytest
import torch

from tests.ops.helpers import NAN, assert_drawn_from
from trt_sampler.sampling_utils import get_rejected_indices, sample_rejected


@pytest.fixture(autouse=True)
def without_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)


def test_the_two_calls_together_emit_the_targets_distribution(device):
    count, generator = 2000, torch.Generator(device).manual_seed(0)
    draft, target = (
        torch.tensor(row, device=device).expand(count, 4) for row in ([0.6, 0.1, 0.3, 0], [0.2, 0.5, 0, 0.3])
    )
    tokens = torch.multinomial(draft, 1, generator=generator)[:, 0].tolist()
    rejected = get_rejected_indices(draft, target, generator, tokens)
    assert len(rejected) / count == pytest.approx(0.7, abs=0.04)
    for (index,) in rejected.tolist():
        tokens[index] = sample_rejected(draft, target, generator, index)
    assert_drawn_from(torch.tensor(tokens), target[0].tolist())


def test_indices_ascend_and_padding_and_the_bonus_row_are_ignored(device):
    draft = torch.tensor([[0.5, 0.5], [1, 0], [NAN, 1], [0, 1]], device=device)
    target = torch.tensor([[[1.0, 0], [0, 1], [1, 0], [0, 1], [1, 0]]], device=device)
    rejected = get_rejected_indices(draft, target, None, [0, 0, 0, 0, -1, -1])
    assert (rejected.dtype, rejected.tolist()) == (torch.int64, [[1], [2], [3]])
    assert get_rejected_indices(draft[:0], target, None, []).shape == (0, 1)


def test_a_draft_fails_if_either_row_is_bad_or_it_is_no_token(device):
    draft = torch.tensor([[1.0, 0], [1, NAN], [0, 0], [1, 0], [1, 0]], device=device)
    target = torch.tensor([[1.0, NAN], [1, 0], [1, 0], [1, 0], [1, 0]], device=device)
    assert get_rejected_indices(draft, target, None, [0, 0, 0, -1, 0]).tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("draft", "target", "token"),
    [
        ([0, 1, 0], [0, 1, 0], 1),
        ([NAN, -1, NAN], [0, 0, 1], 2),
        ([0, 0, 1], [0, 1, NAN], -1),
        ([0, 0, 1], [0, 0, 0], -1),
    ],
    ids=["no residual", "a bad draft", "a bad target", "an empty target"],
)
def test_a_replacement_is_a_token_unless_the_target_is_bad(device, draft, target, token):
    draft, target = (torch.tensor([row], dtype=torch.float32, device=device) for row in (draft, target))
    assert sample_rejected(draft, target, None, 0) == token


@pytest.mark.parametrize(
    ("op", "target", "last", "message"),
    [
        (get_rejected_indices, (2, 3), [0], "an id for each of draft_probs' 2 rows"),
        (get_rejected_indices, (2, 3), [0, 3], r"draft_tokens\[1\] must be in \[-1, 2\]"),
        (get_rejected_indices, (1, 3), [0, 0], r"target_probs must have shape \[>= 2, 3\]"),
        (sample_rejected, (2, 4), 0, r"target_probs must have shape \[>= 2, 3\]"),
        (sample_rejected, (3, 3), 2, r"num_accepted must be in \[0, 1\]"),
    ],
)
def test_bad_arguments_are_named(op, target, last, message):
    with pytest.raises(ValueError, match=message):
        op(torch.ones(2, 3), torch.ones(target), None, last)
