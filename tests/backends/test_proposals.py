"""Drafts that the kernel draws and verifies by their proposals, against the reference."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.backends.test_settings import likely_rows
from tests.backends.twins import SPLIT_VOCAB, assert_same_outputs, build_sampler, differences, settings_of, slots_of
from tests.cases import make_bitmask, make_logits, random_params
from tests.toy_engine import MAX_SEQ_LEN, extras_of, random_entry, shown, state_of, with_random_extras
from trt_sampler import Request
from trt_sampler.engine import ChainDrafts, EngineSampler
from trt_sampler.speculative import SpecWorkerBase

DEPTH = 3


def pairs_of_logits(rng, pool, size, target_ids):
    """The target's [B, DEPTH + 1, vocab], and those of an unsure drafter that is like it, so that its scale moves."""
    vocab = pool.shape[1]
    target = pool[rng.choices(range(len(pool)), k=(DEPTH + 1) * size)].view(size, DEPTH + 1, vocab)
    blur = make_logits("tied", DEPTH, vocab, pool.dtype, seed=rng.getrandbits(16))
    return target, ((target[:, :DEPTH] + blur / 4) * 0.75)[..., target_ids or slice(None)]


def own_vocabulary(rng, vocab, ids):
    return list(dict.fromkeys(ids + rng.sample(range(vocab), vocab // 3)))


def assert_same_drafts(expected, found, params, note):
    wrong = (expected != found.cpu()).nonzero()[:4, 0].tolist()
    assert not wrong, "\n".join(
        f"{note}, row {row}: {found[row]}, not {expected[row]}; {settings_of(params[row])}" for row in wrong
    )


def check_engine(device, vocab, dtype, size, mapped=False, steps=3, **config):
    """Some slots must repeat, and the engine cuts some chains, withdraws some drafts and meets a bad row."""
    rng, (pool, ids) = random.Random(f"{vocab}{size}"), likely_rows("real", vocab, dtype, seed=5)
    target_ids = own_vocabulary(rng, vocab, ids) if mapped else None
    entries = [random_entry(rng, vocab, ids) for _ in range(size)]
    entries = [with_random_extras(rng, entry, ids) if at % 3 == 2 else entry for at, entry in enumerate(entries)]
    must_repeat = torch.tensor([at % 5 == 4 for at in range(size)], dtype=torch.int32)
    sides = []
    for on in ("cpu", device):
        limits = {"max_slots": size, "max_drafts": DEPTH, "max_seq_len": MAX_SEQ_LEN}
        sampler = EngineSampler(vocab_size=vocab, device=on, draft_to_target=target_ids, **limits, **config)
        state = replace(state_of(entries, vocab, on), must_repeat=must_repeat.to(on))
        sides.append((sampler, sampler.bind(state, extras_of(entries, sampler))))
    lengths = torch.tensor([len(entry.prompt) + len(entry.output) for entry in entries])

    for step in range(steps):
        target, drafter = pairs_of_logits(rng, pool, size, target_ids)
        target[-1, step % 3, 7] = drafter[0, -1 - step % 3, 1] = torch.nan
        drafts = []
        for depth in range(DEPTH):
            expected, found = (
                each.draft(
                    binding, drafter[:, depth].to(each.device), depth=depth, lengths=(lengths + depth).to(each.device)
                )
                for each, binding in sides
            )
            assert_same_drafts(expected, found, [entry.params for entry in entries], f"step {step}, draft {depth}")
            drafts.append(expected)
        chains = [chain[: rng.choice([0, 1, 2, 3, 3, 3, 3])] for chain in torch.stack(drafts, 1).tolist()]
        chains = [[draft if rng.random() < 0.9 else rng.choice([-1, ids[0]]) for draft in chain] for chain in chains]
        tensors = {
            "first_rows": torch.tensor([0, *accumulate(1 + len(chain) for chain in chains)]).int(),
            "input_ids": torch.tensor([token for chain in chains for token in (0, *chain)]).int(),
        }
        logits = torch.cat([rows[: 1 + len(chain)] for rows, chain in zip(target, chains, strict=True)])
        batch = [replace(entry, drafts=chain) for entry, chain in zip(entries, chains, strict=True)]
        outs = [
            each.step(
                binding,
                logits.to(each.device),
                lengths=(lengths + torch.tensor(list(map(len, chains)))).to(each.device),
                drafts=ChainDrafts(**{name: tensor.to(each.device) for name, tensor in tensors.items()}),
                logprobs=[None, 3, 0][step % 3],
            )
            for each, binding in sides
        ]
        assert outs[0].errors.equal(outs[1].errors.cpu())
        for entry, expected, found in zip(batch, *(shown(out, batch) for out in outs), strict=True):
            lines = differences(expected, found)
            assert not lines, "\n".join([f"step {step}, drafts {entry.drafts}: {settings_of(entry.params)}", *lines])


@pytest.mark.parametrize(
    ("vocab", "dtype", "size", "options"),
    [
        (40, torch.float32, 90, {}),
        (1000, torch.float16, 90, {"logprobs_mode": "processed"}),
        (5003, torch.bfloat16, 24, {"mapped": True, "top_p_base": "row"}),
        (5003, torch.bfloat16, 24, {"logprobs_mode": "adjusted"}),
        (SPLIT_VOCAB, torch.bfloat16, 4, {}),
        (128_256, torch.bfloat16, 16, {}),
    ],
    ids=str,
)
def test_an_engines_drafts(kernel_device, vocab, dtype, size, options):
    check_engine(kernel_device, vocab, dtype, size, **options)


@pytest.mark.parametrize(
    ("vocab", "dtype", "size", "mapped"),
    [(1000, torch.float16, 90, False), (5003, torch.bfloat16, 32, True), (SPLIT_VOCAB, torch.float32, 4, False)],
    ids=str,
)
def test_a_workers_drafts(kernel_device, vocab, dtype, size, mapped):
    rng, (pool, ids) = random.Random(vocab), likely_rows("real", vocab, dtype, seed=6)
    target_ids = own_vocabulary(rng, vocab, ids) if mapped else None
    params = [random_params(rng, vocab, ids=ids, max_tokens=rng.randint(2, 12)) for _ in range(size)]
    params = [replace(each, seed=None) if at % 4 else each for at, each in enumerate(params)]
    sides = []
    for on in ("cpu", kernel_device):
        sampler = build_sampler(vocab, on, target_ids, max_draft_len=DEPTH, max_num_sequences=size)
        requests = [Request(ids[:4], each) for each in params]
        for request in requests:
            sampler.add_request(request)
        sides.append((SpecWorkerBase(sampler), slots_of(sampler, requests)))

    for step in range(3):
        target, drafter = pairs_of_logits(rng, pool, size, target_ids)
        drafts = torch.empty(size, 0, dtype=torch.int32)
        for depth in range(DEPTH):
            expected, found = (
                worker.sample_draft_tokens(drafter[:, depth].to(slots.device), slots, drafts.to(slots.device))[0]
                for worker, slots in sides
            )
            assert_same_drafts(expected, found, params, f"step {step}, draft {depth}")
            drafts = torch.cat([drafts, expected[:, None]], 1)
        bitmask = make_bitmask(size * (DEPTH + 1), vocab, step) | (0x3333_3333 if step == 1 else -1)
        outs = [worker.sampler.make_outputs(size, num_drafts=DEPTH) for worker, _ in sides]
        for (worker, slots), out in zip(sides, outs, strict=True):
            logits, given, mask = (each.to(slots.device) for each in (target, drafts, bitmask))
            worker.sample_and_accept_draft_tokens(logits, slots, given, bitmask=mask, out=out)
        assert_same_outputs(*outs, f"step {step}")
