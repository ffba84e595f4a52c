"""However a worker's two calls are paired, the output follows the target."""

import pytest
import torch

from tests.sampler.helpers import SMALL_RECORDS, ints, tokens_of
from tests.statistics import assert_follows
from tests.support import add, make_sampler, step
from trt_sampler.speculative import SpecWorkerBase

DRAFT, TARGET = torch.tensor([[0.35, 0.15, 0.26, 0.24], [0.3, 0.3, 0.2, 0.2]]).log()


@pytest.mark.parametrize("return_probs", [False, True])
@pytest.mark.parametrize("rule", ["auto", "rejection", "block"])
def test_draft_logits_never_bias_the_output(device, rule, return_probs):
    size = 400
    sampler = make_sampler(4, device, max_num_sequences=size, max_draft_len=1, acceptance=rule, **SMALL_RECORDS)
    worker, slots = SpecWorkerBase(sampler), ints([add(sampler, top_k=2).slots[0] for _ in range(size)], device)
    logits = DRAFT.to(device).repeat(size, 1)
    drafts, _ = worker.sample_draft_tokens(logits, slots, return_probs=return_probs)
    tokens, _ = worker.sample_and_accept_draft_tokens(
        TARGET.to(device).repeat(size, 2, 1), slots, drafts[:, None], draft_logits=logits[:, None]
    )
    assert_follows(tokens[:, 0].cpu().bincount(minlength=4), [0.5, 0.5, 0, 0])


def test_a_chain_with_parents_gives_the_same_tokens_in_both_layers(device):
    drafts, parents = [0, 2, 0], [-1, 0, 1]
    logits, probs = TARGET.to(device).repeat(4, 1), DRAFT.exp().to(device).repeat(3, 1)
    for seed in range(20):
        sampler = make_sampler(4, device, max_draft_len=3)
        request, twin = (add(sampler, temperature=1.0, seed=seed) for _ in range(2))
        request.draft_ids, request.draft_parents, request.draft_probs = drafts, parents, probs
        step(sampler, [request], logits)
        tokens, counts = SpecWorkerBase(sampler).sample_and_accept_draft_tokens(
            logits,
            ints(twin.slots, device),
            ints([drafts], device),
            draft_probs=probs[None],
            draft_parents=ints([parents], device),
        )
        assert tokens[0, : counts[0]].tolist() == tokens_of(request)
