"""Bad drafts are refused by name or end the draft, and never harm another request."""

import math

import pytest
import torch

from tests.backends.twins import build_sampler
from tests.speculative.test_rules import emitted
from tests.speculative.test_strict import peaks
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason


@pytest.mark.parametrize("bad", [-1, -7, 6, 2**31 + 2, 2**32 + 2])
@pytest.mark.parametrize("as_tensor", [False, True], ids=["list", "tensor"])
def test_an_id_outside_the_vocabulary_ends_the_draft(device, as_tensor, bad):
    sampler = make_sampler(6, device, max_draft_len=3, acceptance="block")
    request, other = add(sampler, top_p=0.5), add(sampler)
    request.draft_ids = torch.tensor([1, bad, 3], device=device) if as_tensor else [1, bad, 3]
    request.draft_probs, other.draft_ids = torch.full((3, 6), 1 / 6, device=device), [5]
    assert all(0 <= token < 6 for prefix in request.row_prefixes() for token in prefix)
    step(sampler, [request, other], peaks(1, 2, 3, 4, 5, 0))
    assert (request.outputs[0].token_ids, other.outputs[0].token_ids) == ([1, 2], [5, 0])


@pytest.mark.parametrize("own", [0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_draft_that_its_distribution_cannot_give_leaves_the_targets_draw(device, rule, own):
    sampler = make_sampler(3, device, max_draft_len=1, acceptance=rule)
    found = emitted(sampler, [[0, 0, 0]] * 2, [1], [[0.5, own, 0.5]], temperature=1.0)
    assert {tokens[0] for tokens in found} == {0, 1, 2}


@pytest.mark.parametrize("probs", [[1.0, 1.0, 1.0], [math.nan, 1.0, -5.0], [math.inf, 1.0, math.inf]], ids=str)
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_an_empty_or_senseless_residual_still_gives_a_kept_token(device, rule, probs):
    sampler = make_sampler(3, device, max_draft_len=1, acceptance=rule)
    assert emitted(sampler, [[0, -math.inf, 0]] * 2, [1], [probs], temperature=1.0) == {(0,), (2,)}


@pytest.mark.parametrize(
    ("drafts", "settings", "tokens", "reason"),
    [
        ([1, 2], {}, [1, 2], FinishReason.ERROR),
        ([1, 5], {}, [1, 2], None),
        ([1, 2], {"end_id": 2}, [1, 2], FinishReason.END_ID),
    ],
    ids=["reached", "behind_a_rejection", "behind_a_stop"],
)
@pytest.mark.parametrize("rule", ["strict", "rejection", "block", "relaxed"])
def test_a_bad_row_fails_only_if_it_is_reached(device, rule, drafts, settings, tokens, reason):
    sampler = make_sampler(6, device, max_draft_len=2, acceptance=rule)
    request, logits = add(sampler, top_p=0.5, **settings), peaks(1, 2, 3)
    request.draft_ids, request.draft_probs = drafts, torch.full((2, 6), 1 / 6, device=device)
    logits[2, 4] = math.nan
    step(sampler, [request], logits)
    assert (request.outputs[0].token_ids, request.outputs[0].finish_reason) == (tokens, reason)
    assert (request.error is not None) == (reason is FinishReason.ERROR)


@pytest.mark.parametrize(
    ("settings", "fields", "message"),
    [
        ({}, {"draft_ids": [1, 2, 3]}, "max_draft_len"),
        ({"n": 2, "temperature": 1.0}, {"draft_ids": [1]}, "n=2"),
        ({"use_beam_search": True}, {"draft_ids": [1]}, "beam search"),
        ({}, {"draft_ids": [1], "draft_probs": torch.ones(1, 4)}, "draft_to_target"),
        ({}, {"draft_ids": [1], "draft_probs": torch.ones(2, 6)}, "draft_probs"),
        ({}, {"draft_ids": [1], "draft_probs": torch.ones(1, 6).int()}, "draft_probs"),
        ({}, {"draft_ids": [1], "draft_probs": [[1.0] * 6]}, "draft_probs"),
        ({}, {"draft_ids": [1, 2], "draft_parents": [-1, 1]}, "draft_parents"),
        ({}, {"draft_ids": [1, 2], "draft_parents": [-1]}, "draft_parents"),
    ],
)
def test_a_refused_step_changes_nothing(device, settings, fields, message):
    sampler = make_sampler(6, device, max_draft_len=2)
    good, bad = add(sampler), add(sampler, **settings)
    good.draft_ids = [1]
    for name, value in fields.items():
        setattr(bad, name, value.to(device) if isinstance(value, torch.Tensor) else value)
    with pytest.raises(ValueError, match=rf"requests\[1\].*{message}"):
        step(sampler, [good, bad], torch.zeros(2 + bad.num_rows, 6))
    step(sampler, [good], peaks(1, 2))
    assert (good.outputs[0].token_ids, bad.outputs[0].token_ids) == ([1, 2], [])


@pytest.mark.parametrize("target_ids", [[], [1, 1], [0, 6], [-1], [0.5]], ids=str)
def test_a_bad_vocabulary_map_is_refused(target_ids):
    with pytest.raises(ValueError, match="draft_to_target"):
        build_sampler(6, "cpu", target_ids)


@pytest.mark.parametrize("parents", [[5, 0], [-1], [-3, -2], "ab"], ids=str)
def test_bad_parents_are_named_before_the_prefixes_are_built(parents):
    def prefixes(request):
        request.draft_ids, request.draft_parents = [1, 2], parents
        return request.row_prefixes()

    with pytest.raises(ValueError, match="draft_parents"):
        prefixes(add(make_sampler(6, max_draft_len=2)))


@pytest.mark.parametrize("nothing", [None, []], ids=str)
def test_withdrawing_a_draft_drops_its_probabilities_and_parents(nothing):
    request = add(make_sampler(6, max_draft_len=2))
    request.draft_ids, request.draft_probs, request.draft_parents = [1], torch.ones(1, 6), [-1]
    request.draft_ids = nothing
    assert (request.draft_probs, request.draft_parents) == (None, None)
