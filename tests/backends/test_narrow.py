"""A drafter with its own vocabulary: read at its own width, it drafts what its widened rows would."""

import math
import random

import pytest
import torch

from tests.backends.test_filtered import BATCHES, SETTINGS, assert_same_rows, drafts_with_probs
from tests.backends.test_settings import likely_rows
from tests.backends.twins import SPLIT_VOCAB, build_sampler, settings_of, slots_of
from tests.cases import DTYPES, make_bitmask, make_logits, random_params
from trt_sampler import Request, StepInputs
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.step.draft_vocabulary import DraftVocabulary

MAPS = ("ascending", "shuffled", "first ids", "last ids", "all ids", "one id")


def make_map(kind, vocab, likely=()):
    rng = random.Random(vocab)
    spread = list(dict.fromkeys([*likely, 0, vocab - 1, *rng.sample(range(vocab), vocab // 4)]))
    return {
        "ascending": sorted(spread),
        "shuffled": rng.sample(spread, len(spread)),
        "first ids": list(range(vocab // 3)),
        "last ids": list(range(vocab - 1, vocab // 2, -1)),
        "all ids": rng.sample(range(vocab), vocab),
        "one id": [vocab // 2],
    }[kind]


def widened(logits, target_ids, vocab):
    return logits.new_full((len(logits), vocab), -math.inf).index_copy_(1, torch.tensor(target_ids), logits)


def drafts(device, vocab, rule, params, prompt, logits, bitmask, target_ids=None, batch=None):
    """Two drafts for each of `params`, in launches of `batch` rows that padding fills up."""
    sampler = build_sampler(vocab, device, target_ids, max_draft_len=2, acceptance=rule)
    requests = [Request(prompt, each) for each in params]
    for request in requests:
        sampler.add_request(request)
    worker, count, batch, found = SpecWorkerBase(sampler), len(params), batch or len(params), []
    all_slots = torch.nn.functional.pad(slots_of(sampler, requests), (0, batch), value=-1)
    for first in range(0, count, batch):
        slots, rows = all_slots[first : first + batch], torch.arange(first, first + batch) % count
        tokens = slots.new_empty(batch, 0)
        for _ in range(2):
            token, _ = worker.sample_draft_tokens(
                logits.to(device)[rows], slots, tokens, bitmask=bitmask[rows].to(device)
            )
            tokens = torch.cat([tokens, token[:, None]], 1)
        found += tokens.tolist()
    assert found[count:] == [[0, 0]] * (len(found) - count)
    return found[:count]


def check_drafts(device, vocab, kind, rule, dtype, batches, pattern="real"):
    rng, (pool, ids) = random.Random(vocab), likely_rows(pattern, vocab, dtype, seed=1)
    target_ids, bitmask = make_map(kind, vocab, ids), make_bitmask(len(pool), vocab)
    logits = pool[:, target_ids]
    logits[3, -1], logits[4], bitmask[::2] = math.nan, -math.inf, -1
    params = [random_params(rng, vocab, ids=ids, max_tokens=20) for _ in pool]
    expected = drafts("cpu", vocab, rule, params, ids[:4], widened(logits, target_ids, vocab), bitmask)
    for batch in batches:
        found = drafts(device, vocab, rule, params, ids[:4], logits, bitmask, target_ids, batch)
        wrong = [
            f"row {row}: {left}, not {right}; {settings_of(params[row])}"
            for row, (left, right) in enumerate(zip(found, expected, strict=True))
            if left != right
        ]
        assert not wrong, "\n".join([f"batch {batch}", *wrong[:4]])


def check_probs(device, vocab, kind, dtype, batches, pattern="real"):
    target_ids, count = make_map(kind, vocab), len(SETTINGS)
    logits = make_logits(pattern, count, len(target_ids), dtype)
    logits[2, -1] = math.nan
    expected_tokens, expected_probs = drafts_with_probs("cpu", widened(logits, target_ids, vocab), count)
    expected_probs = expected_probs[:, target_ids]
    expected_probs[[2, -1]] = torch.eye(1, len(target_ids))
    for batch in batches:
        tokens, probs = drafts_with_probs(device, logits, batch, target_ids, vocab)
        rows = [*range(count), -1]
        assert tokens[rows].tolist() == expected_tokens.tolist(), f"batch {batch}"
        assert_same_rows(probs[rows], expected_probs, True, f"batch {batch}")


def test_the_map_lists_each_strips_columns():
    found = DraftVocabulary([70, 3, 1024, 31, 32], 1025, torch.device("cpu")).map
    assert (found.order.tolist(), found.is_ascending) == ([1, 3, 4, 0, 2], False)
    assert found.starts.tolist() == [0, 2, 3] + [4] * 30 + [5] * 32
    assert DraftVocabulary([3, 31, 32], 1024, torch.device("cpu")).map.is_ascending


def test_a_step_refuses_a_drafters_map():
    sampler = build_sampler(6, "cpu", [4, 2])
    inputs = StepInputs(logits=torch.zeros(1, 2), slots=torch.zeros(1).int(), logits_map=sampler.draft_vocabulary.map)
    with pytest.raises(ValueError, match="logits_map"):
        sampler.step(inputs, sampler.make_outputs(1))


@pytest.mark.parametrize("kind", MAPS)
def test_a_small_vocabulary(device, kind):
    for rule in ("strict", "rejection"):
        check_drafts(device, 203, kind, rule, torch.float32, [16])
    check_probs(device, 203, kind, torch.float32, [len(SETTINGS)], "tied")


@pytest.mark.parametrize("rule", ["strict", "rejection"])
@pytest.mark.parametrize("kind", MAPS)
def test_drafts_in_every_shape_of_launch(kernel_device, kind, rule):
    check_drafts(kernel_device, SPLIT_VOCAB, kind, rule, torch.bfloat16, BATCHES)


@pytest.mark.parametrize("pattern", ["flat", "tied", "mostly_banned"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_go_by_the_targets_ids(kernel_device, dtype, pattern):
    check_drafts(kernel_device, 20_011, "shuffled", "strict", dtype, [16], pattern)
    check_probs(kernel_device, 20_011, "shuffled", dtype, [len(SETTINGS)], pattern)


@pytest.mark.parametrize("kind", MAPS)
def test_probabilities_in_every_shape_of_launch(kernel_device, kind):
    check_probs(kernel_device, SPLIT_VOCAB, kind, torch.bfloat16, (len(SETTINGS), *BATCHES[1:]))
