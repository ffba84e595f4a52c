"""Strict acceptance changes nothing but the number of steps."""

import random

import pytest
import torch

from tests.backends.twins import differences, settings_of, summary
from tests.cases import random_params
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import FinishReason, Request, SamplingParams

VOCAB = 12


def oracle(rng, truth, slip):
    """Drafts the true continuation, also past its end, and gets each token wrong with chance `slip`."""

    def drafter(request):
        ahead = (truth[request][request.outputs[0].num_tokens :] + [1] * 4)[: rng.randint(0, 4)]
        request.draft_ids = [rng.randrange(VOCAB) if rng.random() < slip else token for token in ahead]

    return drafter


def bushy(rng, truth, _):
    """A tree that holds the true continuation among wrong siblings."""

    def drafter(request):
        ids, parents, parent = [], [], -1
        for token in truth[request][request.outputs[0].num_tokens :][:3]:
            siblings = rng.sample([token, (token + 1) % VOCAB], 2)
            parents += [parent, parent]
            parent = len(ids) + siblings.index(token)
            ids += siblings
        request.draft_ids, request.draft_parents = ids, parents

    return drafter


@pytest.mark.parametrize(
    ("make_drafter", "slip"),
    [(oracle, 0.0), (oracle, 0.3), (oracle, 1.0), (bushy, 0.0)],
    ids=["right", "mixed", "random", "tree"],
)
@pytest.mark.parametrize("seed", range(2))
def test_any_drafter_gives_the_tokens_and_scores_of_plain_decoding(device, seed, make_drafter, slip):
    rng, model = random.Random(seed), toy_model(VOCAB, seed=seed)
    sampler = make_sampler(VOCAB, device, max_draft_len=6)
    settings = [(rng.choices(range(VOCAB), k=4), random_params(rng, VOCAB)) for _ in range(16)]
    plain, drafted = ([Request(*each) for each in settings] for _ in range(2))
    for request in plain + drafted:
        sampler.add_request(request)
    decode(sampler, plain, model)
    truth = {twin: request.outputs[0].token_ids for twin, request in zip(drafted, plain, strict=True)}
    decode(sampler, drafted, model, make_drafter(rng, truth, slip))
    for request, twin in zip(plain, drafted, strict=True):
        lines = differences(summary(request), summary(twin))
        assert not lines, "\n".join([settings_of(request.params), *lines])


def peaks(*ids):
    return torch.eye(6)[list(ids)] * 9


@pytest.mark.parametrize(
    ("drafts", "tokens", "accepted"),
    [([], [1], []), ([5], [1], []), ([1, 5, 3], [1, 2], [0]), ([1, 2, 3], [1, 2, 3, 4], [0, 1, 2])],
)
@pytest.mark.parametrize("as_tensor", [False, True], ids=["list", "tensor"])
def test_a_step_emits_the_accepted_drafts_and_one_more(device, as_tensor, drafts, tokens, accepted):
    sampler = make_sampler(6, device, max_draft_len=3)
    request = add(sampler)
    request.draft_ids = torch.tensor(drafts, dtype=torch.int64, device=device) if as_tensor else drafts
    assert request.row_prefixes() == [[0, *drafts[:at]] for at in range(len(drafts) + 1)]
    state = step(sampler, [request], peaks(1, 2, 3, 4)[: request.num_rows])
    assert (request.outputs[0].token_ids, request.accepted_drafts) == (tokens, accepted)
    assert (state.new_tokens.tolist(), request.draft_ids, request.num_rows) == (tokens[-1:], [], 1)


@pytest.mark.parametrize(
    ("settings", "tokens", "reason"),
    [
        ({"end_id": 2}, [1, 2], FinishReason.END_ID),
        ({"stop_token_ids": [[1, 2, 3]]}, [1, 2, 3], FinishReason.STOP_WORDS),
        ({"max_tokens": 1}, [1], FinishReason.LENGTH),
        ({"max_tokens": 3}, [1, 2, 3], FinishReason.LENGTH),
        ({"end_id": 2, "min_tokens": 2}, [1, 0], None),
        ({"end_id": 3, "min_tokens": 2}, [1, 2, 3], FinishReason.END_ID),
    ],
    ids=str,
)
def test_output_ends_at_the_first_stop(device, settings, tokens, reason):
    sampler = make_sampler(6, device, max_draft_len=3)
    request = add(sampler, **settings)
    request.draft_ids = [1, 2, 3]
    step(sampler, [request], peaks(1, 2, 3, 4))
    assert (request.outputs[0].token_ids, request.outputs[0].finish_reason) == (tokens, reason)


def test_each_position_has_its_own_bitmask_row(device):
    sampler = make_sampler(6, device, max_draft_len=2)
    request = add(sampler)
    request.draft_ids = [1, 4]
    bitmask = torch.tensor([[0b000010], [0b110000], [0b100000]], dtype=torch.int32)
    step(sampler, [request], peaks(1, 2, 3), bitmask=bitmask)
    assert request.outputs[0].token_ids == [1, 4, 5]


def test_a_tree_gives_its_accepted_path_and_that_paths_logprobs(device):
    sampler = make_sampler(6, device, max_draft_len=5)
    request = add(sampler, logprobs=0)
    request.draft_ids, request.draft_parents = [5, 1, 2, 3, 2], [-1, -1, 0, 1, 1]
    assert request.row_prefixes() == [[0], [0, 5], [0, 1], [0, 5, 2], [0, 1, 3], [0, 1, 2]]
    logits = peaks(1, 2, 2, 0, 0, 4) * torch.arange(1, 7)[:, None] / 20
    step(sampler, [request], logits)
    assert (request.outputs[0].token_ids, request.accepted_drafts) == ([1, 2, 4], [1, 4])
    expected = logits.log_softmax(1)[[0, 2, 5], [1, 2, 4]].tolist()
    assert request.outputs[0].logprobs == pytest.approx(expected, abs=1e-5)


def test_a_banned_sequence_is_seen_inside_the_draft(device):
    sampler = make_sampler(4, device, max_draft_len=2)
    request = Request([3], SamplingParams(bad_token_ids=[[1, 2]]), output_ids=[0])
    sampler.add_request(request)
    request.draft_ids = [1, 2]
    step(sampler, [request], [[0, 3, 1, 0], [0, 1, 3, 2], [3, 0, 0, 0]])
    assert request.outputs[0].token_ids == [0, 1, 3]


def test_a_bias_follows_its_requests_rows(device):
    sampler = make_sampler(4, device, max_draft_len=2)
    plain, biased = add(sampler), add(sampler, logit_bias={3: 5.0})
    plain.draft_ids, biased.draft_ids = [0, 0], [3]
    step(sampler, [plain, biased], [[2, 1, 0, -1]] * 5)
    assert (plain.outputs[0].token_ids, biased.outputs[0].token_ids) == ([0, 0, 0], [3, 3])


def test_equal_siblings_give_the_longer_of_their_paths(device):
    sampler = make_sampler(6, device, max_draft_len=3)
    request = add(sampler)
    request.draft_ids, request.draft_parents = [1, 1, 2], [-1, -1, 1]
    step(sampler, [request], torch.eye(6)[[1, 2, 2, 5]])
    assert (request.outputs[0].token_ids, request.accepted_drafts) == ([1, 2, 5], [1, 2])


def test_a_step_without_drafts_leaves_none_accepted_and_nothing_for_the_next(device):
    sampler = make_sampler(6, device, max_draft_len=3)
    request = add(sampler)
    request.draft_ids = [1]
    step(sampler, [request], torch.eye(6)[[1, 2]])
    assert request.accepted_drafts == [0]
    request.draft_ids, request.draft_probs, request.draft_parents = [], torch.empty(0, 6, device=device), []
    step(sampler, [request], torch.eye(6)[[3]])
    assert request.accepted_drafts == []
    request.draft_ids = [4]
    step(sampler, [request], torch.eye(6)[[4, 5]])
    assert request.outputs[0].token_ids == [1, 2, 3, 4, 5]
