"""An engine's step on the kernel, against the reference."""

import random

import pytest
import torch

from tests.backends.test_settings import likely_rows
from tests.backends.twins import differences
from tests.cases import make_logits
from tests.toy_engine import Entry, random_entry, run, shown
from trt_sampler import SamplingParams
from trt_sampler.engine import EngineSampler


def check_step(device, vocab, entries, logits, *, sizes=(1, 64), draft_logits=None, options=None, **config):
    """The device takes the entries in steps of each size, and so splits their rows in different ways."""
    reference, kernel = (
        EngineSampler(vocab_size=vocab, max_slots=len(entries), device=on, **config) for on in ("cpu", device)
    )
    options = {"draft_logits": draft_logits, **(options or {})}
    expected = shown(run(reference, entries, logits, **options), entries)
    rows = logits.split([1 + len(entry.drafts) for entry in entries])
    for size in sizes:
        for first in range(0, len(entries) if size > 1 else 6, size):
            order = range(len(entries))[first : first + size]
            out = run(kernel, entries, torch.cat([rows[slot] for slot in order]), order=order, **options)
            for slot, found in zip(order, shown(out, entries[first : first + size]), strict=True):
                lines = differences(*_alike(expected[slot], found))
                assert not lines, "\n".join([f"slot {slot} in a step of {size}: {entries[slot].params}", *lines])


def _alike(expected, found):
    """Rounding may move the far end of a large kept set by a few tokens."""
    if max(expected.get("kept_counts", [0])) <= 2048:
        return expected, found
    for ours, theirs in zip(expected["kept"], found["kept"], strict=False):
        assert len({*ours} ^ {*theirs}) <= 1 + len(ours) // 5000
    return ({name: value for name, value in each.items() if not name.startswith("kept")} for each in (expected, found))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({"top_p_base": "row", "logprobs_mode": "tempered"}, {"logprobs": 5, "named_logprobs": 2}),
        ({"top_p_base": "top_k", "logprobs_mode": "processed"}, {"logprobs": 7, "max_kept_ids": 50}),
        ({"logprobs_mode": "processed_logits"}, {"logprobs": 3}),
        ({"logprobs_mode": "raw_logits"}, {"logprobs": 0, "max_kept_ids": 2048}),
    ],
    ids=["tokens", "tempered", "processed", "processed_logits", "raw_logits"],
)
@pytest.mark.parametrize(
    ("vocab", "dtype", "pattern"),
    [
        (13, torch.float32, "real"),
        (1000, torch.float16, "mostly_banned"),
        (5003, torch.bfloat16, "flat"),
        (50_257, torch.float32, "clustered"),
        (128_256, torch.bfloat16, "real"),
    ],
    ids=str,
)
def test_random_mixes(kernel_device, vocab, dtype, pattern, config, options):
    rng, (pool, ids) = random.Random(f"{vocab}{config}"), likely_rows(pattern, vocab, dtype, seed=vocab)
    entries = [random_entry(rng, vocab, ids) for _ in range(64 if vocab < 10_000 else 24)]
    check_step(
        kernel_device, vocab, entries, pool[[at % len(pool) for at in range(len(entries))]], options=options, **config
    )


@pytest.mark.parametrize("vocab", [1001, 66_001])
@pytest.mark.parametrize("acceptance", ["strict", "rejection", "block"])
def test_ragged_drafts(kernel_device, acceptance, vocab):
    rng, (pool, ids) = random.Random(f"{vocab}{acceptance}"), likely_rows("real", vocab, torch.bfloat16, seed=1)
    pool[:, ids[:3]] += 2
    entries = [random_entry(rng, vocab, ids, max_drafts=3) for _ in range(32)]
    logits = pool[[rng.randrange(len(pool)) for entry in entries for _ in range(1 + len(entry.drafts))]]
    logits[5, 7] = torch.nan
    drafts = {"draft_logits": pool[torch.arange(3 * len(entries)).view(-1, 3) % len(pool)], "max_drafts": 3}
    options = {"logprobs": 2, "max_kept_ids": 64}
    check_step(kernel_device, vocab, entries, logits, sizes=(1, 32), options=options, acceptance=acceptance, **drafts)


@pytest.mark.parametrize("penalised", [40, 700, 20_000])
@pytest.mark.parametrize("pattern", ["real", "narrow", "tied"])
def test_penalties_that_take_out_the_best_tokens(kernel_device, pattern, penalised):
    """The raw maxima are then poor bounds, and the selection has to widen."""
    vocab, draws = (
        66_001,
        [{}, {"top_k": 5}, {"top_k": 50, "top_p": 0.875}, {"top_k": 1500}, {"min_p": 0.25}, {"temperature": 1.0}],
    )
    row = make_logits(pattern, 1, vocab, torch.bfloat16)
    best = row[0].float().topk(penalised).indices.tolist()
    entries = [
        Entry(
            SamplingParams(**{"temperature": 0.7 * bool(draw), **draw, **penalty}, seed=at), best[::2], best[1::2] * 2
        )
        for penalty in ({"repetition_penalty": 3.0}, {"repetition_penalty": 1.2, "frequency_penalty": 9.0})
        for at, draw in enumerate(draws)
    ]
    check_step(kernel_device, vocab, entries, row.expand(len(entries), -1), options={"logprobs": 3})


def test_tables_in_global_memory(kernel_device):
    rng, vocab = random.Random(0), 2**20
    pool, ids = likely_rows("real", vocab, torch.bfloat16, seed=0)
    check_step(
        kernel_device,
        vocab,
        [random_entry(rng, vocab, ids) for _ in range(8)],
        pool[:8],
        sizes=(8,),
        options={"logprobs": 2},
    )
