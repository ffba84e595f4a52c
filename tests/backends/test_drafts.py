"""Verification under every rule, through requests and through the worker's tensors."""

import random

import pytest
import torch

from tests.backends.test_settings import likely_rows
from tests.backends.twins import (
    SPLIT_VOCAB,
    Twins,
    assert_same_outputs,
    build_sampler,
    pool_model,
    settings_of,
    slots_of,
)
from tests.cases import make_bitmask, make_logits, random_params
from trt_sampler import Request
from trt_sampler.speculative import SpecWorkerBase

RULES = ["strict", "rejection", "block", "relaxed"]
SHAPES = [(33, torch.float32, "tied"), (5003, torch.float16, "narrow"), (SPLIT_VOCAB, torch.bfloat16, "real")]


def chain_drafter(rng, model, target_ids, depth):
    """Draws from a blunted copy of the target, with now and then an id that ends the draft."""

    def drafter(request):
        (prefix,), drafts, rows = request.row_prefixes(), [], []
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        for _ in range(rng.randint(0, depth)):
            rows.append((model([prefix + drafts])[0, target_ids].float() * rng.choice([1, 3])).softmax(0))
            drafts.append(int(target_ids[rows[-1].multinomial(1, generator=generator)]))
        if drafts and rng.random() < 0.1:
            drafts[rng.randrange(len(drafts))] = rng.choice([-1, 2**30, 0])
        request.draft_ids = drafts
        if drafts and rng.random() < 0.85:
            request.draft_probs = torch.stack(rows)

    return drafter


def tree_drafter(rng, ids, size):
    def drafter(request):
        request.draft_ids = rng.choices(ids, k=rng.randint(1, size))
        request.draft_parents = [rng.randint(-1, at // 2 - 1) for at in range(len(request.draft_ids))]

    return drafter


def populate(twins, rng, vocab, ids, count):
    for _ in range(count):
        twins.add(random_params(rng, vocab, ids=ids, max_tokens=rng.randint(2, 12)), rng.choices(ids, k=4))


@pytest.mark.parametrize(("vocab", "dtype", "pattern"), SHAPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_chains(kernel_device, rule, vocab, dtype, pattern):
    rng, (pool, ids) = random.Random(rule), likely_rows(pattern, vocab, dtype, seed=1)
    twins = Twins(vocab, kernel_device, max_draft_len=3, acceptance=rule)
    populate(twins, rng, vocab, ids, 32 if vocab < 10_000 else 16)
    model = pool_model(pool)
    twins.run(
        model,
        4,
        chain_drafter(rng, model, torch.arange(vocab), 3),
        lambda rows, step: make_bitmask(rows, vocab, step) | 0x3333_3333 if step % 2 else None,
    )


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_vocabulary_maps(kernel_device, rule):
    vocab, rng = 5003, random.Random(2)
    pool, ids = likely_rows("real", vocab, torch.bfloat16, seed=2)
    target_ids = list(dict.fromkeys(ids[:9] + rng.sample(range(vocab), 500)))
    rng.shuffle(target_ids)
    twins = Twins(vocab, kernel_device, max_draft_len=3, acceptance=rule, draft_to_target=target_ids)
    populate(twins, rng, vocab, ids, 32)
    model = pool_model(pool)
    twins.run(model, 4, chain_drafter(rng, model, torch.tensor(target_ids), 3))


@pytest.mark.parametrize("size", [7, 127])
def test_trees(kernel_device, size):
    vocab, rng = 1000, random.Random(size)
    pool, ids = likely_rows("real", vocab, torch.bfloat16, seed=3)
    pool[:, ids[:3]] += 3
    twins = Twins(vocab, kernel_device, max_draft_len=size)
    populate(twins, rng, vocab, ids, 24)
    twins.run(pool_model(pool), 4, tree_drafter(rng, ids[:3], size))


def check_worker(device, vocab, dtype, rule, size, mapped=False, with_probs=False):
    """Drafts and verifies on both devices, with a padding row, and compares after each call."""
    rng, (pool, ids) = random.Random(size), likely_rows("real", vocab, dtype, seed=4)
    target_ids = list(dict.fromkeys(ids + rng.sample(range(vocab), vocab // 3))) if mapped else None
    params = [random_params(rng, vocab, ids=ids, max_tokens=20) for _ in range(size)]
    sides = []
    for name in ("cpu", device):
        sampler = build_sampler(vocab, name, target_ids, max_draft_len=3, acceptance=rule, max_num_sequences=size + 1)
        requests = [Request(ids[:4], each) for each in params]
        for request in requests:
            sampler.add_request(request)
        slots = torch.nn.functional.pad(slots_of(sampler, requests), (0, 1), value=-1)
        sides.append((SpecWorkerBase(sampler), slots))

    for step in range(2):
        target = pool[torch.tensor(rng.choices(range(len(pool)), k=4 * (size + 1)))].view(size + 1, 4, vocab)
        blur = make_logits("tied", 3, vocab, dtype, seed=step) / 2
        draft = (target[:, :3] + blur)[..., target_ids or slice(None)]
        drafts = torch.empty(size + 1, 0, dtype=torch.int32)
        for depth in range(3):
            expected, found = (
                worker.sample_draft_tokens(draft[:, depth].to(slots.device), slots, drafts.to(slots.device))[0].cpu()
                for worker, slots in sides
            )
            wrong = (expected != found).nonzero()[:, 0].tolist()
            assert not wrong, f"step {step}, draft {depth}: " + "\n".join(
                f"row {row}: {found[row]}, not {expected[row]}; {settings_of(params[row % size])}" for row in wrong[:4]
            )
            drafts = torch.cat([drafts, expected[:, None]], 1)
        given = {"draft_probs": draft.float().softmax(-1).to(dtype)} if with_probs else {"draft_logits": draft}
        outs = [worker.sampler.make_outputs(size + 1, num_drafts=3) for worker, _ in sides]
        for (worker, slots), out in zip(sides, outs, strict=True):
            moved = {name: value.to(slots.device) for name, value in given.items()}
            worker.sample_and_accept_draft_tokens(
                target.to(slots.device), slots, drafts.to(slots.device), out=out, **moved
            )
        wrong = (outs[0].accepted_tokens != outs[1].accepted_tokens.cpu()).any(1).nonzero()[:3, 0].tolist()
        notes = [f"row {row}: drafts {drafts[row].tolist()}; {settings_of(params[row % size])}" for row in wrong]
        assert_same_outputs(*outs, "\n".join([f"step {step}", *notes]))


@pytest.mark.parametrize(
    ("vocab", "dtype", "size"),
    [(SPLIT_VOCAB, torch.bfloat16, 2), (20_011, torch.float32, 12), (1000, torch.float16, 90)],
    ids=str,
)
@pytest.mark.parametrize("rule", RULES)
def test_worker(kernel_device, rule, vocab, dtype, size):
    check_worker(kernel_device, vocab, dtype, rule, size)


@pytest.mark.parametrize(("mapped", "with_probs"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_worker_with_maps_and_probabilities(kernel_device, rule, mapped, with_probs):
    check_worker(kernel_device, 5003, torch.bfloat16, rule, 24, mapped, with_probs)
