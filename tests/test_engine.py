"""`EngineSampler`: the tokens of `TorchSampler`, from an engine's tensors and in an engine's layout."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.cases import make_logits
from tests.statistics import assert_follows
from tests.support import make_sampler, no_sync
from tests.toy_engine import MAX_SEQ_LEN, Entry, random_entry, run, shown, state_of, with_random_extras
from trt_sampler import Request, SamplingParams, StepInputs
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState, TreeDrafts
from trt_sampler.layout import RowError

INF = math.inf
ROW = [math.log(p) for p in (0.4, 0.3, 0.2, 0.07, 0.03)]


def engine(device, vocab_size=5, **options):
    return EngineSampler(**{"vocab_size": vocab_size, "max_slots": 64, "device": device, **options})


def entry(output=(), drafts=(), **params):
    return Entry(SamplingParams(**params), [0], list(output), list(drafts))


@pytest.mark.parametrize(
    ("top_p_base", "has_extras"), [("filtered", False), ("top_k", False), ("row", False), ("filtered", True)]
)
@pytest.mark.parametrize(("acceptance", "max_drafts"), [("strict", 0), ("strict", 3), ("rejection", 3), ("block", 3)])
def test_it_emits_what_a_request_with_the_same_settings_does(device, acceptance, max_drafts, top_p_base, has_extras):
    vocab, rng, nodes = 40, random.Random(f"{acceptance}{max_drafts}{top_p_base}"), 1 + max_drafts
    entries = [random_entry(rng, vocab, range(8), max_drafts) for _ in range(60)]
    if has_extras:
        entries = [with_random_extras(rng, each, range(8)) for each in entries]
    logits = make_logits("peaked", len(entries) * nodes, vocab).view(len(entries), nodes, vocab) / 8
    logits[..., :8] += 4 - torch.arange(8) / 3
    draft_logits = logits[:, :max_drafts] + 0.3 * torch.randn(
        len(entries), max_drafts, vocab, generator=torch.Generator().manual_seed(0)
    )

    sampler = make_sampler(vocab, max_draft_len=max_drafts, acceptance=acceptance)
    for each in entries:
        params = replace(each.params, top_p_base=each.params.top_p_base if has_extras else top_p_base, logprobs=0)
        sampler.add_request(Request(each.prompt, params, output_ids=each.output))
    draft_ids = torch.tensor(
        [[*each.drafts, *[-1] * (max_drafts - len(each.drafts))] for each in entries], dtype=torch.int32
    )
    drafted = {"draft_ids": draft_ids, "draft_logits": draft_logits} if max_drafts else {}
    expected = sampler.make_outputs(len(entries), num_drafts=max_drafts)
    sampler.step(StepInputs(logits=logits.flatten(0, 1), slots=torch.arange(len(entries)).int(), **drafted), expected)

    order = rng.sample(range(len(entries)), len(entries))
    rows = torch.cat([logits[slot, : 1 + len(entries[slot].drafts)] for slot in order])
    room = {"max_seq_len": MAX_SEQ_LEN} if has_extras else {}
    own = engine(device, vocab, max_drafts=max_drafts, acceptance=acceptance, top_p_base=top_p_base, **room)
    out = run(own, entries, rows, order=order, draft_logits=draft_logits if max_drafts else None, logprobs=0)
    for slot, found in zip(order, shown(out, [entries[slot] for slot in order]), strict=True):
        count, failed = int(expected.counts[slot]), bool(expected.errors[slot])
        tokens = expected.new_tokens[slot, None] if not max_drafts else expected.accepted_tokens[slot]
        assert found["tokens"][: found["counts"]] == tokens[:count].tolist() + [0] * failed, entries[slot]
        logprobs = expected.logprobs[slot * nodes :][:count].tolist()
        assert [row[0] for row in found["logprobs"][:count]] == pytest.approx(logprobs, abs=1e-4)
    assert (int(out.counts.max()) > 2) == bool(max_drafts)


@pytest.mark.parametrize(
    ("mode", "settings", "scores"),
    [
        ("raw", {"temperature": 0.5, "top_k": 1}, ROW[:3]),
        ("tempered", {"temperature": 0.5, "top_k": 2}, [math.log(p / 0.2958) for p in (0.16, 0.09, 0.04)]),
        ("processed", {"temperature": 1.0, "top_k": 2}, [math.log(4 / 7), math.log(3 / 7), -INF]),
        ("processed", {"temperature": 0.5, "top_k": 1}, [0, -INF, -INF]),
        ("processed", {"temperature": 0.0, "logit_bias": {4: -INF}}, [math.log(p / 0.97) for p in (0.4, 0.3, 0.2)]),
        ("raw_logits", {"temperature": 0.5, "logit_bias": {0: 1.0}}, ROW[:3]),
        (
            "processed_logits",
            {"temperature": 0.5, "top_k": 2, "logit_bias": {0: 1.0}},
            [2 * ROW[0] + 2, 2 * ROW[1], -INF],
        ),
        ("processed_logits", {"temperature": 0.0}, ROW[:3]),
    ],
    ids=str,
)
def test_each_mode_of_logprobs(device, mode, settings, scores):
    out = run(engine(device, logprobs_mode=mode), [entry(**settings)], [ROW], logprobs=3)
    token = out.tokens.item()
    assert out.logprob_ids.tolist() == [[token, 0, 1, 2]]
    assert out.logprobs[0].tolist() == pytest.approx([scores[token], *scores], abs=1e-5)
    assert (out.ranks.tolist(), out.ranks.dtype, out.tokens.dtype) == ([1 + token], torch.int64, torch.int64)


def test_a_rank_counts_ties_and_the_columns_hold_distinct_ids(device):
    out = run(engine(device), [entry()], [[-INF, 2.0, -INF, 2.0, -INF]], logprobs=4)
    assert (out.logprob_ids.tolist(), out.ranks.tolist()) == ([[1, 1, 3, 0, 2]], [2])
    assert out.logprobs[0].tolist() == pytest.approx([math.log(0.5)] * 3 + [-INF] * 2)


def test_named_ids_take_the_place_of_the_best(device):
    out = run(engine(device), [entry(logprob_token_ids=[4, 2, 3]), entry()], [ROW, ROW], logprobs=1, named_logprobs=3)
    assert out.logprob_ids.tolist() == [[0, 4, 2, 3], [0, 0, 0, 0]]
    assert out.logprobs.flatten().tolist() == pytest.approx(
        [*(ROW[at] for at in (0, 4, 2, 3, 0, 0)), -INF, -INF], abs=1e-5
    )


def test_a_kept_set_is_in_the_order_of_its_ids_or_else_a_bitmask(device):
    entries = [entry(temperature=1.0, top_k=k) for k in (2, 3)]
    out = run(engine(device), entries, [ROW[::-1]] * 2, max_kept_ids=2)
    assert (out.kept_counts.tolist(), out.kept_ids[0].tolist(), out.kept_masks[1].tolist()) == (
        [2, 3],
        [3, 4],
        [0b11100],
    )


def test_padding_and_an_unfinished_prefill_emit_nothing(device):
    entries, prefills = [entry(output=[1, 1])] * 3, torch.tensor([3, 4, 3], dtype=torch.int32)
    out = run(
        engine(device), entries, [ROW[::-1]] * 3, slots=torch.tensor([0, 1, -1]), state={"prefill_lengths": prefills}
    )
    assert (out.tokens.tolist(), out.counts.tolist(), out.rejected.tolist()) == ([[4], [0], [0]], [1, 0, 0], [0, 0, 0])


def test_drafts_that_come_with_a_prefill_are_placeholders(device):
    entries, prefills = [entry(output=[1], drafts=[0, 0])] * 2, torch.tensor([2, 1], dtype=torch.int32)
    out = run(engine(device, max_drafts=3), entries, [ROW] * 6, state={"prefill_lengths": prefills})
    assert (out.tokens.tolist(), out.counts.tolist(), out.rejected.tolist()) == (
        [[0, -1, -1, -1], [0, 0, 0, -1]],
        [1, 3],
        [2, 0],
    )


def test_drafts_count_towards_penalties_and_bad_words(device):
    entries = [entry(drafts=[0, 1], presence_penalty=9.0), entry(drafts=[0, 1], bad_token_ids=[[0, 0, 0], [0, 1, 0]])]
    assert run(engine(device, max_drafts=2), entries, [ROW] * 6).tokens.tolist() == [[0, 1, 2], [0, 1, 1]]


def test_a_bad_word_may_be_kept_out_of_the_prompt(device):
    entries, starts = [entry(bad_token_ids=[[0, 0]])] * 2, torch.tensor([0, 1], dtype=torch.int32)
    assert run(engine(device), entries, [ROW] * 2, state={"bad_words_from": starts}).tokens.tolist() == [[1], [0]]


def test_a_bad_row_emits_token_0_is_counted_and_harms_no_other(device):
    entries = [
        entry(),
        entry(min_tokens=1, min_tokens_banned_ids=[4]),
        entry(),
        entry(min_tokens=1, min_tokens_banned_ids=[4]),
    ]
    sampler, only_last, yields = engine(device), [-INF] * 4 + [0.0], torch.tensor([0, 0, 0, 1], dtype=torch.int32)
    out = run(
        sampler,
        entries,
        [[0, math.nan, 1, 1, 1], only_last, ROW[::-1], only_last],
        logprobs=2,
        state={"early_ids_yield": yields},
    )
    assert (out.tokens.tolist(), out.counts.tolist()) == ([[0], [0], [4], [4]], [1] * 4)
    assert (out.logprob_ids[0].tolist(), out.logprobs[0].tolist()) == ([0, 1, 2], [-INF] * 3)
    assert sampler.failures == {RowError.RAW_NOT_FINITE: 1, RowError.NOTHING_LEFT: 1}


def test_a_processed_row_is_not_edited_again_and_keeps_its_raw_logprobs(device):
    entries, processed = [entry(logit_bias={1: 9.0})] * 2, torch.tensor([[0.0, 0, 0, 1, 0]])
    rows = torch.tensor([0, -1], dtype=torch.int32)
    out = run(engine(device), entries, [ROW] * 2, logprobs=0, processed_logits=processed, processed_rows=rows)
    assert out.tokens.tolist() == [[3], [1]]
    assert out.logprobs[:, 0].tolist() == pytest.approx([ROW[3], ROW[1]], abs=1e-5)


def test_a_bitmask_bans(device):
    assert run(engine(device), [entry()], [ROW], bitmask=torch.tensor([[0b1100]], dtype=torch.int32)).tokens.item() == 2


def test_a_position_is_one_less_than_a_length(device):
    sampler, logits = engine(device, 1000), torch.zeros(8, 1000, device=device)
    binding, lengths = (
        sampler.bind(EngineState(seeds=torch.arange(8, device=device))),
        torch.arange(1, 9, device=device),
    )
    by_length = sampler.step(binding, logits, lengths=lengths).tokens
    assert torch.equal(sampler.step(binding, logits, positions=lengths - 1).tokens, by_length)
    assert not torch.equal(sampler.step(binding, logits, positions=lengths).tokens, by_length)


def test_without_seeds_each_step_and_slot_has_its_own_noise(device):
    def draws():
        sampler = engine(device, seed=3)
        binding, logits = sampler.bind(EngineState()), torch.tensor([ROW] * 64, device=device)
        return torch.cat(
            [sampler.step(binding, logits, lengths=torch.ones(64, device=device).int()).tokens for _ in range(20)], 1
        )

    tokens = draws()
    assert_follows(tokens.flatten().bincount(), torch.tensor(ROW).exp())
    assert len(tokens.unique(dim=0)) == 64
    assert tokens.unique(dim=1).shape[1] == 20
    assert torch.equal(draws(), tokens)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"temperature": torch.ones(2).double()}, "temperature must have dtype torch.float32"),
        ({"seeds": ints(2)}, "seeds must have dtype torch.int64"),
        ({"top_k": ints(2, 1)}, r"top_k must have shape \[any\]"),
        ({"presence_penalty": torch.ones(2)}, "has presence_penalty, and so needs output_counts"),
        ({"output_counts": ints(2, 4)}, "output_counts must have 5 or more adjacent columns"),
        ({"allowed_ids": ints(4, 2).T, "num_allowed": ints(2)}, "allowed_ids must have .* adjacent columns"),
        ({"bias_ids": ints(2, 1)}, "has bias_ids, and so needs biases, num_biases"),
        ({"allowed_ids": ints(2, 4), "num_allowed": ints(2)}, "4 tokens, more than max_list_ids=3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_state_is_refused_by_name(state, message):
    with pytest.raises(ValueError, match=message):
        engine("cpu", max_list_ids=3).bind(EngineState(**state))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": None}, "either lengths or positions"),
        ({"positions": ints(2)}, "either lengths or positions"),
        ({"lengths": ints(1)}, "logits must have 1 rows"),
        ({"lengths": ints(3), "logits": torch.zeros(3, 5)}, "3 entries, and the state and max_slots allow 2"),
        ({"logits": torch.zeros(2, 4)}, "vocab_size=5 columns"),
        ({"slots": torch.zeros(2)}, "slots must have dtype"),
        ({"logprobs": 6}, r"logprobs must be in \[0, 5\]"),
        ({"slots": [0, 1]}, "slots must be a tensor"),
        ({"drafts": ChainDrafts(first_rows=ints(3), input_ids=ints(2)), "flat": True}, "cannot give flat tokens"),
        ({"max_kept_ids": 0}, "max_kept_ids must be in"),
        ({"processed_rows": ints(2)}, "processed_logits must be a tensor"),
        ({"drafts": ChainDrafts(first_rows=ints(2), input_ids=ints(2))}, r"first_rows must have shape \[3\]"),
        (
            {"drafts": ChainDrafts(first_rows=ints(3), input_ids=ints(2), logits=torch.zeros(2, 2, 5))},
            "drafts.logits must",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_step_is_refused_by_name(arguments, message):
    sampler = engine("cpu", max_drafts=1)
    with pytest.raises(ValueError, match=message):
        sampler.step(
            sampler.bind(EngineState(top_k=ints(2))), **{"logits": torch.zeros(2, 5), "lengths": ints(2), **arguments}
        )


def test_a_long_run_of_like_steps_follows_its_tensors_and_never_reuses_an_output(device):
    sampler = engine(device)
    binding, lengths = sampler.bind(EngineState(temperature=ints(3).float().to(device))), ints(3).to(device)
    inputs = [torch.eye(5, device=device)[[step % 5] * 3] for step in range(100)]
    with torch.inference_mode():
        outputs = [sampler.step(binding, logits, lengths=lengths, logprobs=1, flat=True) for logits in inputs[:-1]]
    outputs.append(sampler.step(binding, inputs[-1], lengths=lengths, logprobs=1, flat=True))
    assert [out.tokens.tolist() for out in outputs] == [[step % 5] * 3 for step in range(100)]
    assert [out.logprob_ids[0].tolist() for out in outputs] == [[step % 5] * 2 for step in range(100)]
    assert all(out.counts.data_ptr() % 16 == 0 and out.logprobs.is_contiguous() for out in outputs)
    assert outputs[-1].tokens.add_(1).tolist() == [5] * 3


def test_a_step_that_differs_from_those_before_is_checked_again(device):
    sampler, lengths = engine(device), ints(2).to(device)
    binding, logits = sampler.bind(EngineState(top_k=1 + lengths)), torch.eye(5, device=device)
    for same_values in (logits[1:3], logits[1:3].half(), logits.T[1:3], logits.repeat(1, 2)[1:3]):
        for _ in range(2):
            assert sampler.step(binding, same_values, lengths=lengths).tokens.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="logits must have dtype"):
        sampler.step(binding, logits[1:3].int(), lengths=lengths)
    with pytest.raises(ValueError, match="2 entries, and the state and max_slots allow 1"):
        sampler.step(sampler.bind(EngineState(top_k=lengths[:1])), logits[1:3], lengths=lengths)


def test_it_does_not_start_without_flashinfer(mocker):
    mocker.patch.dict("sys.modules", {"flashinfer": None})
    with pytest.raises(ImportError, match=r"FlashInfer 0\.6\.4"):
        engine("cpu")


@pytest.mark.gpu
def test_a_step_never_waits_and_a_graph_reads_the_current_values():
    sampler, logits = engine("cuda", 1000), torch.zeros(1, 1000, device="cuda")
    binding, lengths = sampler.bind(state_of([entry(temperature=1.0, seed=5)], 1000, "cuda")), ints(1).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = sampler.step(binding, logits, lengths=lengths, logprobs=1)
        with pytest.raises(ValueError, match="give the state `seeds`"):
            sampler.step(sampler.bind(EngineState()), logits, lengths=lengths)
    for _ in range(3):
        with no_sync():
            lengths += 1
            graph.replay()
            eager = sampler.step(binding, logits, lengths=lengths)
        assert torch.equal(captured.tokens, eager.tokens)


def test_an_int64_out_of_range_does_not_wrap_into_it(device):
    sampler = EngineSampler(vocab_size=8, max_slots=2, max_drafts=1, device=device)
    tokens, wrap = torch.zeros(2, 4, dtype=torch.int32, device=device), 1 << 32
    binding = sampler.bind(EngineState(temperature=torch.zeros(2, device=device), tokens=tokens))
    logits = torch.arange(8.0, device=device).repeat(4, 1)
    lengths, slots = torch.tensor([[wrap + 3, 3], [0, wrap + 1]], device=device)
    out = sampler.step(binding, logits[:2], lengths=lengths, slots=slots)
    assert (out.errors.tolist(), out.counts.tolist()) == ([RowError.OUT_OF_RANGE, 0], [1, 0])
    drafts = TreeDrafts(input_ids=torch.tensor([[0, 7], [0, wrap + 7]], device=device))
    assert sampler.step(binding, logits, lengths=lengths * 0 + 3, drafts=drafts).tokens.tolist() == [[7, 7], [7, -1]]
