"""`nominate` and `commit` on shards that start anywhere, against a whole-row step of the reference."""

import random
from itertools import pairwise

import pytest
import torch

from tests.backends.test_settings import likely_rows
from tests.backends.twins import assert_same_outputs, settings_of, slots_of
from tests.cases import make_bitmask, random_params
from tests.support import add, make_sampler
from trt_sampler import Request, SamplingParams, StepInputs
from trt_sampler.layout import RowError

DRAWS = [
    {"temperature": 0.0, "top_k": None, "top_p": None, "min_p": None},
    {"temperature": 0.9, "top_k": None, "top_p": None, "min_p": None, "top_p_decay": None},
    {"temperature": 1.2, "top_k": 64},
    {"top_k": 5},
]
WHOLE_ROW_FILTERS = {
    "top_p_base": "row",
    "top_n_sigma": 1.0,
    "typical_p": 0.9,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "xtc_probability": 0.5,
    "temperature_last": True,
}


def sharded_step(sampler, slots, logits, cuts, **inputs):
    nodes = len(logits) // len(slots)
    candidates = torch.full((len(cuts) - 1, len(logits), 65, 2), -7, dtype=torch.int32, device=sampler.device)
    for into, (start, end) in zip(candidates, pairwise(cuts), strict=True):
        batch = StepInputs(logits=logits[:, start:end], slots=slots, vocab_offset=start, **inputs)
        sampler.nominate(batch, into)
    out = sampler.make_outputs(len(slots), num_drafts=nodes - 1, scores=False)
    sampler.commit(batch, candidates, out)
    return out


def check_shards(device, cuts, dtype, pattern, size, drafts):
    vocab, rng = cuts[-1], random.Random(size)
    pool, ids = likely_rows(pattern, vocab, dtype, seed=6)
    off = {name: getattr(SamplingParams(), name) for name in WHOLE_ROW_FILTERS}
    params = [random_params(rng, vocab, ids=ids, **off, **DRAWS[row % len(DRAWS)]) for row in range(size)]
    sides = []
    for name in ("cpu", device):
        sampler = make_sampler(vocab, name, max_draft_len=drafts, max_num_sequences=size)
        requests = [Request(ids[:5], each) for each in params]
        for request in requests:
            sampler.add_request(request)
        sides.append((sampler, slots_of(sampler, requests)))
    (reference, reference_slots), (sampler, slots) = sides

    for step in range(3):
        logits = pool[rng.choices(range(len(pool)), k=size * (1 + drafts))]
        inputs = {"bitmask": make_bitmask(len(logits), vocab)} if step == 1 else {}
        if drafts:
            inputs["draft_ids"] = logits.argmax(1).view(size, -1)[:, :drafts].int().contiguous()
        if step == 2:
            logits[0, vocab - 1] = torch.nan
        expected = reference.make_outputs(size, num_drafts=drafts, scores=False)
        reference.step(StepInputs(logits=logits, slots=reference_slots, **inputs), expected)
        moved = {name: value.to(device) for name, value in inputs.items()}
        found = sharded_step(sampler, slots, logits.to(device), cuts, **moved)
        wrong = (expected.new_tokens != found.new_tokens.cpu()).nonzero()[:3, 0].tolist()
        notes = [f"row {row}: {settings_of(params[row])}" for row in wrong]
        assert_same_outputs(expected, found, "\n".join([f"step {step}", *notes]))


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize(
    ("cuts", "dtype", "pattern", "size"),
    [
        ((0, 3, 70), torch.float32, "real", 8),
        ((0, 1, 333, 350, 1000), torch.float16, "tied", 150),
        ((0, 1667, 3335, 5003), torch.bfloat16, "mostly_banned", 40),
        ((0, 25_129, 50_257), torch.bfloat16, "narrow", 4),
        ((0, 64_128, 128_256), torch.bfloat16, "real", 8),
    ],
    ids=str,
)
def test_shards_give_the_whole_rows_tokens(kernel_device, cuts, dtype, pattern, size, drafts):
    check_shards(kernel_device, cuts, dtype, pattern, size, drafts)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"top_k": 65},
        {"min_p": 0.1},
        *({"temperature": 0.8, "top_k": 5, "top_p": 0.9, name: value} for name, value in WHOLE_ROW_FILTERS.items()),
        {"use_beam_search": True},
    ],
    ids=str,
)
def test_settings_that_need_the_whole_row_fail_alone(device, settings):
    sampler = make_sampler(200, device)
    slots = slots_of(sampler, [add(sampler, **settings), add(sampler)])
    out = sharded_step(sampler, slots, torch.arange(200.0, device=device).repeat(2, 1), (0, 77, 200))
    assert (out.errors.tolist(), out.new_tokens.tolist()) == ([RowError.NEEDS_GATHER, 0], [0, 199])
