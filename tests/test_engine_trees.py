"""An engine's trees of drafts, and the logprobs that go with engines that have them."""

import math
import random

import pytest
import torch

from tests.sampler.helpers import ints
from trt_sampler import RowError, SamplingParams
from trt_sampler.engine import EngineSampler, EngineState, TreeDrafts


def counting(ids):
    """The logits of a model that counts upwards, over 8 tokens."""
    return 20 * torch.eye(8, device=ids.device).roll(1, 1)[ids.flatten()]


def greedy(device, **options):
    sampler = EngineSampler(vocab_size=8, max_slots=2, max_drafts=4, device=device, **options)
    return sampler, sampler.bind(EngineState(temperature=torch.zeros(2, device=device)))


def test_the_longest_path_is_emitted_in_the_engines_layout(device):
    sampler, binding = greedy(device)
    ids = torch.tensor([[0, 5, 1, 6, 2], [3, 5, 1, 6, 2], [0] * 5], device=device)
    links = {"first_children": [1, 3, 4, -1, -1], "next_siblings": [-1, 2, -1, -1, -1]}
    drafts = TreeDrafts(
        input_ids=ids, max_tokens=3, **{k: torch.tensor([v] * 3, device=device) for k, v in links.items()}
    )
    out = sampler.step(
        binding, counting(ids), slots=ints([0, 1, -1], device), lengths=ints([4] * 3, device), drafts=drafts
    )
    assert (out.tokens[:, :3].tolist(), out.counts.tolist()) == ([[1, 2, 3], [4, -1, -1], [0, -1, -1]], [3, 1, 0])
    assert out.emitted_rows.tolist() == [[0, 2, 4], [5, -1, -1], [-1, -1, -1]]
    assert out.row_tokens.tolist() == [1, 0, 2, 0, 3, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0]


def test_a_bad_row_ends_the_path(device):
    sampler, binding = greedy(device)
    ids = torch.tensor([[0, 1, 2]], device=device)
    logits = counting(ids)
    logits[1] = math.nan
    out = sampler.step(binding, logits, lengths=ints([4], device), drafts=TreeDrafts(input_ids=ids))
    assert (out.tokens.tolist(), out.emitted_rows.tolist()) == ([[1, 0, -1]], [[0, 1, -1]])
    assert out.errors.tolist() == [RowError.RAW_NOT_FINITE]


def test_any_links_are_safe(device):
    sampler, binding = greedy(device)
    ids, rng = torch.tensor([[0, 1, 2, 3, 4]] * 2, device=device), random.Random(0)
    for _ in range(20):
        first, following = torch.tensor(rng.choices([-1, 0, 1, 2, 3, 4, 5, 2**40], k=20), device=device).view(2, 2, 5)
        drafts = TreeDrafts(input_ids=ids, first_children=first, next_siblings=following)
        out = sampler.step(binding, counting(ids), lengths=ints([4, 4], device), drafts=drafts)
        for tokens, count in zip(out.tokens.tolist(), out.counts.tolist(), strict=True):
            assert tokens[: max(count, 1)] == list(range(1, count + 1))


def test_a_chain_is_verified_by_its_proposals_from_the_roots_length(device):
    sampler = EngineSampler(vocab_size=8, max_slots=32, max_drafts=3, device=device)
    binding = sampler.bind(EngineState(seeds=torch.arange(32, device=device)))
    logits, lengths = torch.zeros(32, 8, device=device), ints([4] * 32, device)
    drafts = [sampler.draft(binding, logits, depth=depth, lengths=lengths + depth) for depth in range(2)]
    ids = torch.stack([drafts[0] * 0, *drafts], 1)
    out = sampler.step(binding, logits.repeat(3, 1), lengths=lengths, drafts=TreeDrafts(input_ids=ids))
    assert (out.counts == 3).all()


@pytest.mark.parametrize("extra", [{}, {"xtc_probability": 1.0, "xtc_threshold": 0.1}], ids=["plain", "with a ceiling"])
def test_adjusted_logprobs_follow_the_penalties_and_precede_the_filters(device, extra):
    sampler = EngineSampler(vocab_size=4, max_slots=2, max_seq_len=1, device=device, logprobs_mode="adjusted")
    state = EngineState(
        temperature=torch.full((2,), 0.5, device=device),
        top_k=ints([2, 2], device),
        presence_penalty=torch.full((2,), math.log(2), device=device),
        output_counts=ints([[1, 0, 0, 0], [0, 1, 0, 0]], device),
        tokens=ints([[0], [0]], device),
    )
    extras = sampler.make_extras()
    extras.set(0, SamplingParams(**extra), prompt_length=0)
    logits = torch.tensor([[8.0, 3.0, 1.0, 0.0]] * 2, device=device).log()
    out = sampler.step(
        sampler.bind(state, extras), logits, lengths=ints([1, 1], device), logprobs=4, split_logprobs=True
    )
    probs = torch.tensor([[16, 9, 1, 0], [64, 2.25, 1, 0]]) / torch.tensor([[26], [67.25]])
    assert out.logprob_ids.tolist() == [*out.tokens[:, 0].tolist(), 0, 1, 2, 3, 0, 1, 2, 3]
    assert out.logprobs.isfinite().all()
    expected = torch.cat([probs.gather(1, out.tokens.cpu())[:, 0], probs.flatten()])
    torch.testing.assert_close(out.logprobs.exp().cpu(), expected)
