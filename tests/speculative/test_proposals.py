"""Drafts that the sampler draws itself, and verifies against what it drew them from."""

import random
from dataclasses import replace

import pytest
import torch

from tests.sampler.helpers import SMALL_RECORDS, ints
from tests.speculative.drafting_engine import CASES, Case, DraftingEngine, count_outputs
from tests.statistics import assert_follows
from tests.support import add, make_sampler
from trt_sampler import SamplingParams
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState
from trt_sampler.speculative import SpecWorkerBase


def many(device, on_cpu):
    return on_cpu if device == "cpu" else 16_384


@pytest.mark.parametrize("name", CASES)
def test_whole_outputs_follow_the_target(device, name):
    case, length = CASES[name]
    engine = DraftingEngine(case, many(device, 100), 2, device)
    assert_follows(count_outputs(engine, length, rounds=8), case.exact(length))


@pytest.mark.parametrize("options", [{"must_repeat": True}, {"acceptance": "strict"}], ids=str)
def test_a_slot_that_must_repeat_gets_the_tokens_of_plain_decoding(device, options):
    case, _ = CASES["filters and a penalty"]
    drafting, plain = (DraftingEngine(case, 24, 3, device, **options) for _ in range(2))
    tokens, counts = drafting.generate(8)
    assert tokens.equal(plain.generate(8, drafting=False)[0])
    assert counts.max() == 4


@pytest.mark.parametrize("must_repeat", [False, True])
def test_a_drafter_that_equals_the_target_loses_no_draft(device, must_repeat):
    case, _ = CASES["filters and a penalty"]
    engine = DraftingEngine(replace(case, drafter=case.target), 16, 3, device, must_repeat)
    assert [engine.generate(1)[1].tolist() for _ in range(3)] == [[4] * 16] * 3


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_the_fit_undoes_a_wrong_scale(device, factor):
    target = torch.tensor([0.6, 0.25, 0.1, 0.05]).log().repeat(4, 1)
    engine = DraftingEngine(Case(target, target * factor), 64, 1, device)
    before, *_, after = (engine.generate(1)[1] for _ in range(3))
    assert (before == 1).any()
    assert (after == 2).all()


def test_the_fit_turns_greedy_for_a_drafter_that_knows_only_the_best_token(device):
    target = torch.tensor([0.9, 0.1, 0, 0, 0, 0]).log().repeat(6, 1)
    drafter = torch.tensor([0.1, -9, 0, 0, 0, 0]).repeat(6, 1)
    engine = DraftingEngine(Case(target, drafter), 64, 1, device)
    engine.generate(1)
    logits, lengths = engine.drafter[:1].expand(64, 6), torch.ones_like(engine.slots)
    assert not engine.sampler.draft(engine.binding, logits, depth=0, lengths=lengths).any()


def test_a_draft_without_a_matching_proposal_is_verified_strictly(device):
    case, _ = CASES["filters and a penalty"]
    stale, fresh = (DraftingEngine(case, 32, 1, device) for _ in range(2))
    lengths, inputs = torch.full_like(stale.slots, 5), torch.stack([stale.slots * 0, stale.slots % 4], 1).flatten()
    stale.sampler.draft(stale.binding, stale.drafter[:1].expand(32, 4), depth=0, lengths=lengths - 1)
    drafts = ChainDrafts(first_rows=torch.arange(0, 65, 2, device=device).int(), input_ids=inputs.int())
    found, expected = (
        each.sampler.step(each.binding, each.target[inputs], lengths=lengths + 1, drafts=drafts).tokens
        for each in (stale, fresh)
    )
    assert found.equal(expected)


def test_a_drafter_with_its_own_vocabulary_and_a_depth_on_the_device(device):
    sampler = EngineSampler(vocab_size=8, max_slots=2, max_drafts=2, device=device, draft_to_target=[6, 1, 4])
    state = EngineState(
        temperature=torch.tensor([0.0, 0.1], device=device),
        seeds=torch.tensor([1, 2], device=device),
        presence_penalty=torch.full((2,), 20.0, device=device),
        output_counts=torch.zeros(2, 8, dtype=torch.int32, device=device),
    )
    binding, logits = sampler.bind(state), torch.tensor([[9.0, 0.0, 5.0]] * 3, device=device)
    slots, depth = ints([1, 0, -1], device), torch.tensor(0, device=device)
    assert sampler.draft(binding, logits, depth=depth, slots=slots, lengths=slots * 0 + 3).tolist() == [6, 6, 0]
    assert sampler.draft(binding, logits, depth=depth + 1, slots=slots, lengths=slots * 0 + 4).tolist() == [4, 4, 0]
    assert sampler.draft(binding, logits, depth=depth + 2, slots=slots, lengths=slots * 0 + 5).tolist() == [0, 0, 0]


def test_drawing_drafts_needs_seeds(device):
    sampler = EngineSampler(vocab_size=4, max_slots=1, max_drafts=1, device=device)
    with pytest.raises(ValueError, match="a state with seeds"):
        sampler.draft(sampler.bind(EngineState()), torch.zeros(1, 4, device=device), depth=0, lengths=ints([1], device))


@pytest.mark.gpu
def test_a_graph_drafts_and_verifies_as_eager_calls_do():
    case, _ = CASES["filters and a penalty"]
    eager, captured = (DraftingEngine(case, 64, 2, "cuda") for _ in range(2))
    first_rows = torch.arange(0, 64 * 3 + 1, 3, device="cuda").int()
    lengths = torch.ones(64, dtype=torch.int64, device="cuda")

    def step(engine):
        inputs = [lengths % 4]
        for depth in range(2):
            logits = engine.drafter[inputs[-1]]
            inputs.append(engine.sampler.draft(engine.binding, logits, depth=depth, lengths=lengths + depth))
        ids = torch.stack(inputs, 1).flatten()
        drafts = ChainDrafts(first_rows=first_rows, input_ids=ids.int())
        return engine.sampler.step(engine.binding, engine.target[ids], lengths=lengths + 2, drafts=drafts).tokens

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = step(captured)
    for _ in range(5):
        graph.replay()
        assert tokens.equal(step(eager))
        lengths += 3


PROBS = torch.tensor([0.4, 0.3, 0.2, 0.1])


def test_the_worker_draws_its_drafts_by_default(device):
    """Shared noise would let 0.65 of them stand, and greedy drafts 0.1. The overlap of the two is 0.7."""
    size = many(device, 1500)
    worker = SpecWorkerBase(make_sampler(4, device, max_num_sequences=size, max_draft_len=1, **SMALL_RECORDS))
    slots = ints(add(worker.sampler, temperature=1.0, n=size).slots, device)
    drafts, _ = worker.sample_draft_tokens(
        torch.tensor([0.2, 0.2, 0.2, 0.4], device=device).log().expand(size, 4), slots
    )
    tokens, counts = worker.sample_and_accept_draft_tokens(
        PROBS.log().to(device).repeat(size, 2, 1), slots, drafts[:, None]
    )
    assert_follows(tokens[:, 0].cpu().bincount(minlength=4), PROBS)
    assert_follows(counts.cpu().bincount()[1:], [0.3, 0.7])


@pytest.mark.parametrize("return_probs", [False, True])
@pytest.mark.parametrize("rule", ["auto", "rejection", "block"])
def test_no_call_between_a_draft_and_its_verification_biases_it(device, rule, return_probs):
    """Each request drafts under other settings than it is verified with, and its neighbours come and go."""
    rng, size = random.Random(rule), 400 if device == "cpu" else 2000
    sampler = make_sampler(4, device, max_num_sequences=size + 1, max_draft_len=1, acceptance=rule, **SMALL_RECORDS)
    worker, logits = SpecWorkerBase(sampler), PROBS.log().to(device)[None]
    drawn = []
    for _ in range(size):
        first = rng.choice([{"temperature": 0.25}, {"temperature": 0.0}, {"temperature": 3.0, "top_k": 2}])
        request = add(sampler, **first)
        drawn.append(
            (request, *worker.sample_draft_tokens(logits, ints(request.slots, device), return_probs=return_probs))
        )
        for call in rng.sample(["neighbour", "update", "redraw"], rng.randint(0, 2)):
            if call == "neighbour":
                other = add(sampler, temperature=2.0)
                worker.sample_draft_tokens(-logits, ints(other.slots, device), return_probs=rng.random() < 0.5)
                sampler.cancel(other)
            elif call == "update":
                sampler.update_params(request, SamplingParams(temperature=rng.choice([0.0, 5.0])))
            else:
                drawn[-1] = (
                    request,
                    *worker.sample_draft_tokens(logits, ints(request.slots, device), return_probs=return_probs),
                )
        sampler.update_params(request, SamplingParams(temperature=1.0))
    requests, drafts, probs = zip(*drawn, strict=True)
    given = {"draft_probs": torch.stack(probs)} if return_probs else {"draft_logits": logits.repeat(size, 1, 1)}
    slots = ints([request.slots[0] for request in requests], device)
    tokens, _ = worker.sample_and_accept_draft_tokens(logits.repeat(size, 2, 1), slots, torch.stack(drafts), **given)
    assert_follows(tokens[:, 0].cpu().bincount(minlength=4), PROBS)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_an_engine_may_withdraw_the_drafts_that_its_grammar_forbids(device, rule):
    size, q = many(device, 400), torch.tensor([0.45, 0.05, 0.25, 0.25])
    drawn = q.multinomial(size, replacement=True, generator=torch.Generator().manual_seed(0))
    sampler = EngineSampler(vocab_size=4, max_slots=size, max_drafts=1, acceptance=rule, device=device, seed=0)
    drafts = ChainDrafts(
        first_rows=torch.arange(0, 2 * size + 1, 2, device=device).int(),
        input_ids=drawn.where(drawn < 2, -1).repeat_interleave(2).int().to(device),
        logits=q.log().to(device).repeat(size, 1, 1),
    )
    out = sampler.step(
        sampler.bind(EngineState()),
        torch.zeros(2 * size, 4, device=device),
        lengths=ints([5] * size, device),
        drafts=drafts,
        bitmask=ints([[0b11]] * 2 * size, device),
    )
    assert_follows(out.tokens[:, 0].cpu().bincount(minlength=4), [0.5, 0.5, 0, 0])


@pytest.mark.parametrize("row", [[2.0, 1.0, 0.5, 0.1], [0.3, -0.2, 0.5, 0.4], [0.2, 0.1, 0.1, 0.1]], ids=str)
def test_a_row_that_is_no_distribution_counts_as_none(device, row):
    def tokens(**given):
        worker = SpecWorkerBase(make_sampler(4, device, max_draft_len=1, acceptance="rejection"))
        slots = ints(add(worker.sampler, temperature=1.0, n=32, seed=1).slots, device)
        logits = PROBS.log().to(device).repeat(32, 2, 1)
        return worker.sample_and_accept_draft_tokens(logits, slots, slots[:, None] * 0, **given)[0]

    assert tokens(draft_probs=torch.tensor(row, device=device).repeat(32, 1, 1)).equal(tokens())
