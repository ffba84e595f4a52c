"""The worker on an engine's packed logits: one row for each context, and one for each position of a generation."""

import pytest
import torch

from tests.sampler.helpers import ints, random_logits
from tests.support import add, make_sampler, no_sync
from trt_sampler.speculative import SpecWorkerBase

VOCAB, SIZE, DRAFTS = 12, 4, 2
LOGITS = random_logits(SIZE, DRAFTS + 1, VOCAB)


def start(device, rule="strict"):
    sampler = make_sampler(VOCAB, device, max_draft_len=DRAFTS, acceptance=rule)
    slots = [add(sampler, temperature=0.5, seed=seed, presence_penalty=0.1).slots[0] for seed in range(SIZE)]
    return SpecWorkerBase(sampler), ints(slots, device), LOGITS.argmax(-1)[:, :DRAFTS].int().to(device)


def packed(contexts, device):
    return torch.cat([LOGITS[:contexts, 0], LOGITS[contexts:].flatten(0, 1)]).to(device)


def padded_result(device, rule, contexts, **options):
    worker, slots, drafts = start(device, rule)
    drafts[:contexts] = -1
    return [
        part.tolist() for part in worker.sample_and_accept_draft_tokens(LOGITS.to(device), slots, drafts, **options)
    ]


@pytest.mark.parametrize("rule", ["strict", "rejection", "block"])
@pytest.mark.parametrize("contexts", [1, 2, SIZE])
def test_packed_rows_give_what_padded_rows_give(device, rule, contexts):
    probs = LOGITS[:, :DRAFTS].softmax(-1).to(device)
    expected = padded_result(device, rule, contexts, draft_probs=probs)
    assert expected[1][:contexts] == [1] * contexts
    assert contexts == SIZE or max(expected[1]) > 1
    worker, slots, drafts = start(device, rule)
    result = worker.sample_and_accept_draft_tokens(
        packed(contexts, device), slots, drafts, draft_probs=probs, num_contexts=contexts
    )
    assert [part.tolist() for part in result] == expected


def test_contexts_may_come_last(device):
    worker, slots, drafts = start(device)
    drafts[:2] = -1
    logits, rows = packed(2, device).roll(-2, 0), ints([6, 7, 0, 3], device)
    result = worker.sample_and_accept_draft_tokens(logits, slots, drafts, logits_rows=rows)
    assert [part.tolist() for part in result] == padded_result(device, "strict", 2)


def test_larger_outputs_give_the_batchs_own_entries(device):
    worker, slots, drafts = start(device)
    out = worker.sampler.make_outputs(SIZE + 3, num_drafts=DRAFTS)
    result = worker.sample_and_accept_draft_tokens(packed(2, device), slots, drafts, num_contexts=2, out=out)
    assert [part.tolist() for part in result] == padded_result(device, "strict", 2)


@pytest.mark.gpu
def test_packed_rows_can_be_captured():
    (worker, slots, drafts), logits, graph = start("cuda"), packed(2, "cuda"), torch.cuda.CUDAGraph()
    worker.sample_and_accept_draft_tokens(logits, torch.full_like(slots, -1), drafts, num_contexts=2)
    with torch.cuda.graph(graph), no_sync():
        result = worker.sample_and_accept_draft_tokens(logits, slots, drafts, num_contexts=2)
    graph.replay()
    assert [part.tolist() for part in result] == padded_result("cuda", "strict", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_contexts": 1}, "logits must have 10 rows"),
        ({"num_contexts": 5}, r"num_contexts must be in \[0, 4\]"),
        ({"num_contexts": -1}, "num_contexts must be in"),
        ({"num_contexts": 2, "logits_rows": torch.zeros(SIZE, dtype=torch.int32)}, "give one"),
        ({"logits_rows": torch.zeros(1, dtype=torch.int32)}, r"logits_rows must have shape \[4\]"),
    ],
)
def test_a_wrong_packing_is_refused(options, message):
    worker, slots, drafts = start("cpu")
    with pytest.raises(ValueError, match=message):
        worker.sample_and_accept_draft_tokens(packed(2, "cpu"), slots, drafts, **options)
