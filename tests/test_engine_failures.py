"""What an engine learns of a bad row, and the scores of given tokens."""

import math

import pytest
import torch

from tests.sampler.helpers import ints
from trt_sampler import RowError
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState


def best_is_three(device, rows=2):
    return torch.arange(4.0, device=device).repeat(rows, 1)


def test_errors_name_the_entry_that_failed(device):
    sampler, logits = EngineSampler(vocab_size=4, max_slots=3, device=device), best_is_three(device, 4)
    logits[0, 1], logits[2] = math.nan, -math.inf
    binding = sampler.bind(EngineState(temperature=torch.zeros(3, device=device)))
    out = sampler.step(binding, logits, slots=ints([0, 1, 2, -1], device), lengths=ints([1] * 4, device), flat=True)
    assert out.errors.dtype == torch.int32
    assert out.errors.tolist() == [RowError.RAW_NOT_FINITE, 0, RowError.NOTHING_LEFT, 0]
    assert (out.tokens.tolist(), out.counts.tolist()) == ([0, 3, 0, 0], [1, 1, 1, 0])


@pytest.mark.parametrize(("draft", "tokens", "error"), [(3, [3, 0], RowError.RAW_NOT_FINITE), (1, [3, -1], 0)])
def test_a_bad_row_fails_its_entry_only_if_the_step_reaches_it(device, draft, tokens, error):
    sampler, logits = EngineSampler(vocab_size=4, max_slots=1, max_drafts=1, device=device), best_is_three(device)
    logits[1, 0] = math.nan
    binding = sampler.bind(EngineState(temperature=torch.zeros(1, device=device)))
    drafts = ChainDrafts(first_rows=ints([0, 2], device), input_ids=ints([0, draft], device))
    out = sampler.step(binding, logits, lengths=ints([4], device), drafts=drafts)
    assert (out.tokens.tolist(), out.errors.tolist()) == ([tokens], [error])


def test_an_entry_whose_rows_pass_the_end_of_the_logits_fails_alone(device):
    sampler = EngineSampler(vocab_size=4, max_slots=2, max_drafts=1, device=device)
    binding = sampler.bind(EngineState(temperature=torch.zeros(2, device=device)))
    drafts = ChainDrafts(first_rows=ints([0, 2, 4], device), input_ids=ints([0, 3, 0, 3], device))
    out = sampler.step(binding, best_is_three(device, 3), lengths=ints([4, 4], device), drafts=drafts)
    assert (out.tokens.tolist(), out.errors.tolist()) == ([[3, 3], [0, -1]], [0, RowError.MISPLACED])


@pytest.mark.parametrize("length", [5, 40, 10**8])
def test_a_length_past_the_tokens_fails_its_row_alone(device, length):
    sampler = EngineSampler(vocab_size=4, max_slots=2, device=device)
    state = EngineState(
        temperature=torch.zeros(2, device=device),
        tokens=ints([[1] * 4] * 2, device),
        bad_tokens=ints([[1, 3]] * 2, device),
        bad_offsets=ints([[0, 2]] * 2, device),
        num_bad_words=ints([1, 1], device),
    )
    out = sampler.step(sampler.bind(state), best_is_three(device), lengths=ints([length, 4], device), flat=True)
    assert (out.tokens.tolist(), out.errors.tolist()) == ([0, 2], [RowError.OUT_OF_RANGE, 0])


@pytest.mark.parametrize("excess", [1, 10**8])
@pytest.mark.parametrize(
    ("count", "lists"),
    [
        ("num_biases", {"bias_ids": [[3]], "biases": [[1.0]]}),
        ("num_allowed", {"allowed_ids": [[3]]}),
        ("num_early_ids", {"early_ids": [[0]], "min_lengths": [9]}),
        ("num_bad_words", {"bad_tokens": [[0]], "bad_offsets": [[0, 1]], "tokens": [[1]]}),
        ("num_named", {"named_ids": [[0]]}),
    ],
)
def test_a_count_past_its_list_fails_its_row_alone(device, count, lists, excess):
    sampler = EngineSampler(vocab_size=4, max_slots=2, device=device)
    tensors = {name: torch.tensor(rows * 2, device=device) for name, rows in lists.items()}
    tensors = {name: each if each.is_floating_point() else each.int() for name, each in tensors.items()}
    state = EngineState(temperature=torch.zeros(2, device=device), **tensors, **{count: ints([1 + excess, 1], device)})
    out = sampler.step(sampler.bind(state), best_is_three(device), lengths=ints([1, 1], device), named_logprobs=1)
    assert (out.tokens.tolist(), out.errors.tolist()) == ([[0], [3]], [RowError.OUT_OF_RANGE, 0])


def test_neighbouring_seeds_give_unrelated_steps(device):
    def steps(seed):
        sampler = EngineSampler(vocab_size=1000, max_slots=8, device=device, seed=seed)
        binding, logits = sampler.bind(EngineState()), torch.zeros(8, 1000, device=device)
        lengths = ints([1] * 8, device)
        return {tuple(sampler.step(binding, logits, lengths=lengths, flat=True).tokens.tolist()) for _ in range(4)}

    assert len(steps(0) | steps(1)) == 8


def test_a_state_that_is_not_bound_is_refused(device):
    sampler = EngineSampler(vocab_size=4, max_slots=2, device=device)
    with pytest.raises(ValueError, match="binding must be"):
        sampler.step(EngineState(), best_is_three(device), lengths=ints([1, 1], device))


def test_given_tokens_are_scored(device):
    sampler = EngineSampler(vocab_size=4, max_slots=1, device=device, logprobs_mode="processed")
    probs = [0.1, 0.4, 0.3, 0.2]
    out = sampler.score(
        torch.tensor([probs] * 3, device=device).log(), torch.tensor([3, 1, 2**32 + 1], device=device), logprobs=1
    )
    assert (out.logprob_ids.tolist(), out.ranks.tolist()) == ([[3, 1], [1, 1], [2**31 - 1, 1]], [3, 1, 5])
    torch.testing.assert_close(out.logprobs.exp().cpu(), torch.tensor([[0.2, 0.4], [0.4, 0.4], [0.0, 0.4]]))


def test_a_given_token_scores_the_very_bits_that_it_did_when_drawn(device):
    sampler = EngineSampler(vocab_size=70_001, max_slots=3, device=device, seed=0)
    logits = torch.randn(3, 70_001, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    drawn = sampler.step(sampler.bind(EngineState()), logits, lengths=ints([1] * 3, device), logprobs=5, flat=True)
    copies = 1 if device == "cpu" else 100  # another shape of launch
    scored = sampler.score(logits.repeat(copies, 1), drawn.tokens.repeat(copies), logprobs=2)
    assert scored.logprobs[-3:].equal(drawn.logprobs[:, :3])
    assert scored.ranks[-3:].equal(drawn.ranks)


def test_draft_logits_are_read_at_the_drafts_own_temperature(device):
    """The draft is then certain, and stands as often as the target draws it."""
    size = 200
    sampler = EngineSampler(vocab_size=2, max_slots=size, max_drafts=1, device=device, seed=0)
    logits = torch.tensor([0.6, 0.4], device=device).log()
    drafts = ChainDrafts(
        first_rows=torch.arange(0, 2 * size + 1, 2, device=device).int(),
        input_ids=ints([0] * 2 * size, device),
        logits=logits.repeat(size, 1, 1),
    )
    binding = sampler.bind(EngineState(draft_temperature=torch.full((size,), 0.01, device=device)))
    out = sampler.step(binding, logits.repeat(2 * size, 1), lengths=ints([3] * size, device), drafts=drafts)
    assert 0.5 < (out.tokens[:, 0] == 0).float().mean() < 0.7
