"""`SpecWorkerBase` on tensors, and in a CUDA graph."""

import math

import pytest
import torch

from tests.backends.twins import build_sampler, slots_of
from tests.speculative.markov import one_step
from tests.speculative.test_strict import peaks
from tests.support import add, decode, make_sampler, no_sync, toy_model
from trt_sampler import FinishReason, TorchSampler
from trt_sampler.speculative import SpecWorkerBase

VOCAB = 40
TARGET = toy_model(VOCAB)([[token] for token in range(VOCAB)])
DRAFT = TARGET + toy_model(VOCAB, scale=0.7, seed=1)([[token] for token in range(VOCAB)])
SETTINGS = [
    {},
    {"temperature": 1.0},
    {"top_k": 9, "top_p": 0.9, "frequency_penalty": 0.5},
    {"min_p": 0.1, "no_repeat_ngram_size": 2},
]


def start(device, rule):
    sampler = make_sampler(VOCAB, device, max_draft_len=3, acceptance=rule)
    requests = [add(sampler, seed=seed, max_tokens=24, **each) for seed, each in enumerate(SETTINGS)]
    return SpecWorkerBase(sampler), requests, slots_of(sampler, requests)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_a_drafter_equal_to_the_target_drafts_the_plain_output(device):
    worker, requests, _ = start(device, "strict")
    decode(worker.sampler, requests, lambda prefixes: TARGET[[prefix[-1] for prefix in prefixes]])
    worker, _, slots = start(device, "strict")
    table, tokens = TARGET.to(device), torch.zeros_like(slots)[:, None]
    for _ in range(6):
        tokens = torch.cat([tokens, one_step(worker, slots, tokens[:, -1], table, table, 3)[0]], 1)
    assert tokens[:, 1:].tolist() == [request.outputs[0].token_ids for request in requests]


def test_draft_lengths_differ_and_padding_emits_nothing(device):
    worker = SpecWorkerBase(TorchSampler.Args(vocab_size=6, max_draft_len=2, max_seq_len=16, device=device))
    slots = [add(worker.sampler, end_id=end).slots[0] for end in (5, 5, 5, 1)]
    drafts = torch.tensor([[1, 2], [1, -1], [-1, -1], [1, 2], [1, 2]], device=device)
    out = worker.sampler.make_outputs(5, num_drafts=2)
    tokens, counts = worker.sample_and_accept_draft_tokens(
        peaks(1, 2, 3).to(device).expand(5, 3, 6), ints([*slots, -1], device), drafts, out=out
    )
    assert tokens.tolist() == [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, -1, -1], [-1, -1, -1]]
    assert (counts.tolist(), out.finish_reasons.tolist()) == (
        [3, 2, 1, 1, 0],
        [0, 0, 0, FinishReason.END_ID, 0],
    )


def test_a_tree_reports_its_nodes(device):
    worker = SpecWorkerBase(make_sampler(6, device, max_draft_len=3))
    out = worker.sampler.make_outputs(1, num_drafts=3)
    tokens, _ = worker.sample_and_accept_draft_tokens(
        peaks(1, 0, 2, 3).to(device),
        slots_of(worker.sampler, [add(worker.sampler)]),
        ints([[4, 1, 2]], device),
        draft_parents=ints([[-1, -1, 1]], device),
        out=out,
    )
    assert (tokens.tolist(), out.accepted_nodes.tolist()) == ([[1, 2, 3, -1]], [[0, 2, 3, -1]])


@pytest.mark.parametrize("rule", ["strict", "rejection"])
@pytest.mark.parametrize("with_probs", [False, True])
def test_a_smaller_vocabulary_drafts_the_targets_ids(device, with_probs, rule):
    worker = SpecWorkerBase(build_sampler(6, device, [4, 2, 5], max_draft_len=1, acceptance=rule))
    slots = slots_of(worker.sampler, [add(worker.sampler, temperature=1.0) for _ in range(3)])
    tokens, probs = worker.sample_draft_tokens(torch.eye(3, device=device) * 99, slots, return_probs=with_probs)
    assert tokens.tolist() == [4, 2, 5]
    assert probs.round().tolist() == torch.eye(3).tolist() if with_probs else probs is None


@pytest.mark.parametrize("rule", ["strict", "rejection"])
@pytest.mark.parametrize("with_probs", [False, True])
def test_a_bad_drafter_row_or_padding_drafts_token_0(device, with_probs, rule):
    worker = SpecWorkerBase(make_sampler(6, device, max_draft_len=1, acceptance=rule))
    slots = [add(worker.sampler, top_k=3).slots[0] for _ in range(2)]
    logits = peaks(1, 2, 3).to(device) * 9
    logits[0] = math.nan
    assert worker.sample_draft_tokens(logits, ints([*slots, -1], device), return_probs=with_probs)[0].tolist() == [
        0,
        2,
        0,
    ]


@pytest.mark.parametrize(
    ("target_ids", "change", "message"),
    [
        (None, {"draft_tokens": torch.zeros(2, 3, dtype=torch.int32)}, "max_draft_len"),
        (None, {"draft_tokens": torch.zeros(2, 2)}, "draft_ids"),
        (None, {"logits": torch.zeros(2, 2, 6)}, "logits"),
        (None, {"logits": torch.zeros(3, 2, 6)}, "logits"),
        (None, {"draft_probs": torch.zeros(2, 2, 4)}, "draft_to_target"),
        (None, {"draft_logits": torch.zeros(2, 2, 4)}, "draft_to_target"),
        (None, {"draft_logits": torch.zeros(2, 2, 6), "draft_probs": torch.zeros(2, 2, 6)}, "either"),
        ([4, 2, 5], {"draft_probs": torch.zeros(2, 2, 6)}, "draft_to_target"),
        ([4, 2, 5], {"draft_logits": torch.zeros(2, 2, 2)}, "draft_to_target"),
    ],
)
def test_wrong_tensors_are_refused(target_ids, change, message):
    worker = SpecWorkerBase(build_sampler(6, "cpu", target_ids, max_draft_len=2))
    given = {
        "logits": torch.zeros(2, 3, 6),
        "slots": ints([0, 1], "cpu"),
        "draft_tokens": ints([[1, 1]] * 2, "cpu"),
    }
    with pytest.raises(ValueError, match=message):
        worker.sample_and_accept_draft_tokens(**given | change)


def test_a_narrow_drafter_needs_a_map():
    with pytest.raises(ValueError, match="draft_to_target"):
        SpecWorkerBase(make_sampler(6)).sample_draft_tokens(torch.zeros(1, 4), ints([0], "cpu"))


def stepper(device, rule, with_probs):
    """A step that feeds itself, with the tensor that it fills."""
    worker, _, slots = start(device, rule)
    out, target, draft = (
        worker.sampler.make_outputs(len(slots), num_drafts=3),
        TARGET.to(device),
        DRAFT.to(device),
    )
    out.new_tokens.zero_()
    return lambda: one_step(worker, slots, out.new_tokens, target, draft, 3, with_probs, out), out.accepted_tokens


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "with_probs"),
    [("strict", False), ("rejection", False), ("block", False), ("auto", True), ("relaxed", False)],
)
def test_a_graph_replays_the_eager_tokens_and_a_step_makes_no_sync(rule, with_probs):
    run, tokens = stepper("cuda", rule, with_probs)
    eager = []
    with no_sync():
        for _ in range(8):
            run()
            eager.append(tokens.clone())

    run, tokens = stepper("cuda", rule, with_probs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for expected in eager:
        graph.replay()
        assert tokens.tolist() == expected.tolist()
    assert len({str(tokens.tolist()) for tokens in eager[:6]}) == 6
