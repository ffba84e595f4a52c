"""Rows that are written out: `filter_rows`, and a drafter's probabilities."""

import math

import pytest
import torch

from tests.backends.twins import ALL_SHAPES, SPLIT_VOCAB, build_sampler, slots_of
from tests.cases import DTYPES, PATTERNS, make_logits
from tests.ops.helpers import probs_in_torch
from tests.support import add
from trt_sampler.backends.slotless import backend_for
from trt_sampler.features import NAMED
from trt_sampler.layout import Ties
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.step import columns

INF = math.inf
# (temperature, top-k, top-p): nothing, the sorted list, sets too large for it, and each way to be greedy.
SETTINGS = [
    *[(1.0, 0, 1.0), (0.8, 50, 0.95), (1.0, 2, 1.0), (0.7, 1000, 0.61), (1.0, 2048, 1.0), (1.0, 5000, 1.0)],
    *[(1.3, 5000, 0.93), (1.0, 0, 0.91), (2.0, 0, 0.31), (0.0, 7, 0.5), (1.0, 1, 1.0), (1.0, 0, 0.0)],
]
BATCHES = [min(most, len(SETTINGS)) + others for most, others in ALL_SHAPES]  # one for each shape of a launch


def filter_rows(logits, settings, ties, as_probs):
    """Starts from a poisoned output, with a row on each side that must stay so."""
    names = ("temperature", "top_k", "top_p")
    values = [torch.tensor(each, device=logits.device) for each in zip(*settings, strict=True)]
    fields = columns.of(flags=sum(NAMED[name].flag for name in names), **dict(zip(names, values, strict=True)))
    rows, vocab = logits.shape
    out = logits.new_full((rows + 2, vocab), math.nan, dtype=torch.float32 if as_probs else logits.dtype)
    backend_for(logits.device, vocab).filter_rows(logits, fields, out[1:-1], ties, as_probs=as_probs)
    assert out[[0, -1]].isnan().all()
    return out[1:-1].cpu()


def assert_same_rows(found, expected, as_probs, note):
    """Only the edge of a kept set past the sorted list's size may differ, by what fp32 rounding explains."""
    dropped = 0 if as_probs else -INF
    for row, (left, right) in enumerate(zip(found, expected, strict=True)):
        count, agree = int((right != dropped).sum()), (left == dropped) == (right == dropped)
        agree |= as_probs & ((left - right).abs() < 1e-37)
        slack = 1 + count // 5000 if count > 2048 else 0
        assert (~agree).sum() <= slack, f"{note}, row {row}: {int((left != dropped).sum())} tokens, not {count}"
        tolerance = {"rtol": 2e-3 if slack else 1e-4, "atol": 1e-37} if as_probs else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(
            left[agree], right[agree], **tolerance, msg=lambda text, row=row: f"{note}, row {row}: {text}"
        )


def check_all_shapes(device, logits, ties, batches=BATCHES):
    """`logits` has a row for each of SETTINGS."""
    count = len(SETTINGS)
    for as_probs in (False, True):
        expected = filter_rows(logits, SETTINGS, ties, as_probs)
        for batch in batches:
            for first in range(0, count, batch):
                rows = [(first + index) % count for index in range(batch)]
                found = filter_rows(logits.to(device)[rows], [SETTINGS[row] for row in rows], ties, as_probs)
                note = f"{as_probs=}, batch {batch} from {SETTINGS[first]} on"
                assert_same_rows(found[:count], expected[rows[:count]], as_probs, note)
                assert torch.equal(found[count:], found[: max(batch - count, 0)]), note


@pytest.mark.parametrize(
    ("settings", "kept", "all_kept"),
    [
        ((1.0, 3, 1.0), [1, 2, 3, 5], [1, 2, 3, 5]),
        ((1.0, 0, 0.75), [1, 2, 3, 5], [1, 2, 3, 5]),
        pytest.param((1.0, 3, 0.8), [1, 2, 3, 5], [1, 2, 3, 5], id="top-p's share is of top-k's ties too"),
        ((1.0, 0, 0.1), [1, 3], [1, 3]),
        ((1.0, 1, 1.0), [1], [1, 3]),
        ((1.0, 0, 0.0), [1], [1, 3]),
        ((0.0, 1, 1.0), [1], [1]),
        pytest.param((1.0, 0, 1.0), *[[0, 1, 2, 3, 5, 6]] * 2, id="a token that underflows stays"),
    ],
    ids=str,
)
def test_each_rule_for_ties(device, settings, kept, all_kept):
    logits = torch.tensor([[1, 3, 2, 3, -INF, 2, -500]], device=device)
    for ties, ids in ((Ties.KEPT, kept), (Ties.ALL_KEPT, all_kept)):
        expected = torch.full((1, 7), -INF).index_copy_(1, torch.tensor(ids), logits.cpu()[:, ids])
        assert torch.equal(filter_rows(logits, [settings], ties, False), expected), ties
        torch.testing.assert_close(filter_rows(logits, [settings], ties, True), expected.softmax(1))


def test_a_bad_row_is_empty(device):
    logits = torch.tensor([[1, math.nan, 2], [1, INF, 2], [-INF] * 3, [0, -INF, 1]], device=device)
    settings = [(1.0, 2, 0.5)] * 4
    assert filter_rows(logits, settings, Ties.KEPT, False).tolist() == [[-INF] * 3] * 3 + [[-INF, -INF, 1]]
    assert filter_rows(logits, settings, Ties.KEPT, True).round(decimals=5).tolist() == [[0, 0, 0]] * 3 + [[0, 0, 1]]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(kernel_device, pattern):
    check_all_shapes(kernel_device, make_logits(pattern, len(SETTINGS), SPLIT_VOCAB, torch.bfloat16), Ties.KEPT)


@pytest.mark.parametrize("ties", [Ties.KEPT, Ties.ALL_KEPT])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_rules_and_bad_rows(kernel_device, dtype, ties):
    logits = make_logits("real", len(SETTINGS), 128_256, dtype)
    logits[:, [5, 100_000]] = 19
    logits[2, -1], logits[4, 70_000], logits[8] = math.nan, INF, -INF
    check_all_shapes(kernel_device, logits, ties, BATCHES[:3])


@pytest.mark.parametrize("vocab", [1, 2, 7, 33, 1000, 1025, 262_147, 1 << 20])
def test_sizes(kernel_device, vocab):
    check_all_shapes(kernel_device, make_logits("real", len(SETTINGS), vocab, torch.float16), Ties.ALL_KEPT, (1, 12))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_unaligned_view(kernel_device, dtype):
    storage = make_logits("real", len(SETTINGS), 5003, dtype)
    for as_probs in (False, True):
        found, expected = (
            filter_rows(storage.to(device)[:, 1:5001], SETTINGS, Ties.KEPT, as_probs)
            for device in (kernel_device, "cpu")
        )
        assert_same_rows(found, expected, as_probs, f"{as_probs=}")


def drafts_with_probs(device, logits, batch, draft_to_target=None, vocab=None):
    """One request for each of SETTINGS in turn, with other settings that this mode ignores, and then padding."""
    vocab = vocab or logits.shape[1]
    sampler = build_sampler(vocab, device, draft_to_target, max_draft_len=2, max_num_sequences=batch)
    requests = []
    for seed in range(batch):
        temperature, top_k, top_p = SETTINGS[seed % len(SETTINGS)]
        ignored = {"min_p": 0.3, "repetition_penalty": 2.0} if seed % 2 else {}
        requests.append(add(sampler, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, **ignored))
    slots = torch.nn.functional.pad(slots_of(sampler, requests), (0, 1), value=-1)
    rows = logits.to(device)[torch.arange(batch + 1) % len(logits)]
    tokens, probs = SpecWorkerBase(sampler).sample_draft_tokens(rows, slots, slots[:, None] * 0, return_probs=True)
    return tokens.cpu(), probs.cpu()


def test_a_drafters_probabilities_are_those_of_the_ops(device):
    logits = make_logits("tied", len(SETTINGS), 300)
    logits[3, 9] = math.nan
    tokens, probs = drafts_with_probs(device, logits, len(SETTINGS))
    expected = probs_in_torch(logits, *map(torch.tensor, zip(*SETTINGS, strict=True)))
    expected[3, 0] = 1  # a drafter proposes token 0 for a bad row
    torch.testing.assert_close(probs, torch.cat([expected, torch.eye(1, 300)]), rtol=1e-4, atol=0)
    assert probs.gather(1, tokens.long()[:, None]).min() > 0


@pytest.mark.parametrize(("pattern", "dtype"), [("real", torch.bfloat16), ("tied", torch.float32)], ids=str)
def test_drafts_with_probabilities(kernel_device, pattern, dtype):
    logits, count = make_logits(pattern, len(SETTINGS), SPLIT_VOCAB, dtype), len(SETTINGS)
    logits[2, 9] = math.nan
    expected_tokens, expected_probs = drafts_with_probs("cpu", logits, count)
    for batch in (count, *BATCHES[1:]):
        tokens, probs = drafts_with_probs(kernel_device, logits, batch)
        rows = [*range(count), -1]
        assert tokens[rows].tolist() == expected_tokens.tolist(), f"batch {batch}"
        assert_same_rows(probs[rows], expected_probs, True, f"batch {batch}")
