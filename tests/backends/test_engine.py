"""An engine's step on the kernel, against the reference."""

import random
from dataclasses import replace

import pytest
import torch

from tests.backends.test_settings import likely_rows
from tests.backends.twins import differences
from tests.cases import make_logits
from tests.toy_engine import MAX_SEQ_LEN, Entry, extras_of, random_entry, run, shown, with_random_extras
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


def entries_with_extras(rng, count, vocab, ids, **options):
    return [with_random_extras(rng, random_entry(rng, vocab, ids[:8], **options), ids[:8]) for _ in range(count)]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({"logprobs_mode": "tempered"}, {"logprobs": 5, "named_logprobs": 2}),
        ({"logprobs_mode": "processed"}, {"logprobs": 7, "max_kept_ids": 50}),
        ({"logprobs_mode": "processed_logits"}, {"logprobs": 3}),
    ],
    ids=["tokens", "tempered", "processed", "processed_logits"],
)
@pytest.mark.parametrize(
    ("vocab", "dtype", "pattern"),
    [(13, torch.float32, "real"), (1000, torch.float16, "mostly_banned"), (128_256, torch.bfloat16, "real")],
    ids=str,
)
def test_random_mixes_with_records(kernel_device, vocab, dtype, pattern, config, options):
    rng, (pool, ids) = random.Random(f"records{vocab}{config}"), likely_rows(pattern, vocab, dtype, seed=vocab)
    entries = entries_with_extras(rng, 64 if vocab < 10_000 else 24, vocab, ids)
    logits = pool[[at % len(pool) for at in range(len(entries))]]
    check_step(kernel_device, vocab, entries, logits, options=options, max_seq_len=MAX_SEQ_LEN, **config)


@pytest.mark.parametrize("acceptance", ["strict", "rejection", "block"])
def test_ragged_drafts_with_records(kernel_device, acceptance):
    vocab = 5003
    rng, (pool, ids) = random.Random(f"records{acceptance}"), likely_rows("real", vocab, torch.bfloat16, seed=1)
    pool[:, ids[:3]] += 2
    entries = entries_with_extras(rng, 64, vocab, ids, max_drafts=3)
    logits = pool[[rng.randrange(len(pool)) for entry in entries for _ in range(1 + len(entry.drafts))]]
    drafts = {"draft_logits": pool[torch.arange(3 * len(entries)).view(-1, 3) % len(pool)], "max_drafts": 3}
    config = {"acceptance": acceptance, "max_seq_len": MAX_SEQ_LEN}
    check_step(kernel_device, vocab, entries, logits, options={"logprobs": 2, "max_kept_ids": 64}, **config, **drafts)


def test_records_on_processed_rows(kernel_device):
    """The state's edits are left out there, and the record's are not."""
    rng, vocab = random.Random(3), 5003
    pool, ids = likely_rows("real", vocab, torch.float32, seed=3)
    entries = entries_with_extras(rng, 64, vocab, ids)
    options = {
        "logprobs": 8,
        "processed_logits": pool.flip(0).contiguous(),
        "processed_rows": torch.tensor([at % len(pool) if at % 4 else -1 for at in range(64)], dtype=torch.int32),
    }
    config = {"logprobs_mode": "processed", "max_seq_len": MAX_SEQ_LEN}
    logits = pool[[at % len(pool) for at in range(64)]]
    check_step(kernel_device, vocab, entries, logits, sizes=(64,), options=options, **config)


def test_records_that_edit_more_tokens_than_the_lists_can(kernel_device):
    vocab, history = 66_001, 20_000
    row = make_logits("real", 1, vocab, torch.bfloat16)
    best = row[0].float().topk(history).indices.tolist()
    edits = [{"no_repeat_ngram_size": 1}, {"penalty_last_n": history, "presence_penalty": 9.0}]
    entries = [
        Entry(SamplingParams(temperature=0.7, seed=1, top_k=top_k, **edit), best[:1], best[1:])
        for edit in edits
        for top_k in (None, 50)
    ]
    check_step(
        kernel_device, vocab, entries, row.expand(4, -1), sizes=(4,), options={"logprobs": 3}, max_seq_len=history
    )


@pytest.mark.parametrize("max_drafts", [0, 2])
def test_a_thinking_budget_over_many_steps_and_a_slots_next_request(kernel_device, max_drafts):
    """The kernel notes in the record how far it has searched, which must hold neither drafts nor an old request."""
    rng, vocab, count = random.Random(max_drafts), 13, 8
    tags = {"thinking_start_ids": [0, 3], "thinking_end_ids": [1, 2], "thinking_forced_ids": [4, 1, 2]}

    def request():
        params = SamplingParams(temperature=1.0, seed=rng.getrandbits(63), thinking_token_budget=3, **tags)
        return Entry(params, rng.choices(range(5), k=rng.choice([2, 30, 900])))

    entries = [request() for _ in range(count)]
    samplers = [
        EngineSampler(vocab_size=vocab, max_slots=count, device=on, max_drafts=max_drafts, max_seq_len=MAX_SEQ_LEN)
        for on in ("cpu", kernel_device)
    ]
    tables, forced = [extras_of(entries, sampler) for sampler in samplers], 0
    for step in range(40):
        entries = [replace(entry, drafts=rng.choices(range(4), k=rng.randint(0, max_drafts))) for entry in entries]
        logits = torch.tensor([2.0, 0, 0, 2] + [-torch.inf] * 9).repeat(sum(1 + len(e.drafts) for e in entries), 1)
        expected, found = (
            shown(run(sampler, entries, logits, extras=table), entries)
            for sampler, table in zip(samplers, tables, strict=True)
        )
        assert found == expected, f"step {step}"
        for entry, result in zip(entries, expected, strict=True):
            entry.output += result["tokens"][: result["counts"]]
            forced += 4 in result["tokens"]
        if step % 4 == 3:
            slot = rng.randrange(count)
            entries[slot] = request()
            for table in tables:
                params = SamplingParams(thinking_token_budget=3, **tags)
                table.set(slot, params, prompt_length=len(entries[slot].prompt))
    assert forced > 5


@pytest.mark.parametrize("has_extras", [False, True])
def test_tables_in_global_memory(kernel_device, has_extras):
    rng, vocab = random.Random(0), 2**20
    pool, ids = likely_rows("real", vocab, torch.bfloat16, seed=0)
    entries = (
        entries_with_extras(rng, 8, vocab, ids) if has_extras else [random_entry(rng, vocab, ids) for _ in range(8)]
    )
    room = {"max_seq_len": MAX_SEQ_LEN} if has_extras else {}
    check_step(kernel_device, vocab, entries, pool[:8], sizes=(8,), options={"logprobs": 2}, **room)
