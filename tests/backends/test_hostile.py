"""Tensors that no model should produce, and indices that no engine should pass."""

import math

import pytest
import torch

from tests.backends.test_draw import filters
from tests.backends.twins import Twins, slots_of
from tests.cases import DTYPES, make_logits
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason, StepInputs
from trt_sampler.layout import RowError

VOCAB = 5003
PATHS = [
    {},
    {"temperature": 1.0},
    {"top_k": 50, "logprobs": 2},
    {"top_k": 3000},
    {"top_p": 0.9},
    {"min_p": 0.1},
]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def raw_step(sampler, logits, slots, **inputs):
    drafts = inputs["draft_ids"].shape[1] if "draft_ids" in inputs else 0
    out = sampler.make_outputs(len(slots), num_drafts=drafts)
    sampler.step(StepInputs(logits=logits.to(sampler.device), slots=ints(slots, sampler.device), **inputs), out)
    return out


def peaks(ids, vocab=VOCAB):
    return torch.nn.functional.one_hot(torch.tensor(ids), vocab).float() * 100


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("column", [0, 2500, VOCAB - 1, slice(None)], ids=str)
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf], ids=["nan", "negative_nan", "inf"])
def test_a_poisoned_row_fails_alone(device, value, column, dtype):
    sampler = make_sampler(VOCAB, device)
    hiding = [
        {"bad_token_ids": [0, 2500, VOCAB - 1]},
        {"allowed_token_ids": [9]},
        {"repetition_penalty": 2.0},
    ]
    requests = [add(sampler, [0, 2500], **settings) for settings in PATHS + hiding for _ in range(2)]
    logits = peaks([9] * len(requests)).to(dtype)
    logits[::2, column] = value
    state = step(sampler, requests, logits)
    pairs = len(requests) // 2
    assert state.outputs.errors.tolist() == [RowError.RAW_NOT_FINITE, 0] * pairs
    assert [request.outputs[0].token_ids for request in requests] == [[], [9]] * pairs
    assert state.new_tokens.tolist() == [0, 9] * pairs


def test_rows_of_minus_infinity_have_nothing_to_draw(device):
    sampler = make_sampler(VOCAB, device)
    requests = [add(sampler, **settings) for settings in PATHS]
    state = step(sampler, requests, torch.full((len(PATHS), VOCAB), -math.inf))
    assert state.outputs.errors.tolist() == [RowError.NOTHING_LEFT] * len(PATHS)


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {3: 3e38}},
        {"repetition_penalty": 0.25},
        {"embedding_bias": torch.full((VOCAB,), 3e38)},
        {"embedding_bias": torch.zeros(VOCAB).index_fill(0, torch.tensor(77), math.nan)},
    ],
    ids=["bias", "penalty", "embedding_bias", "nan_bias"],
)
def test_an_overflow_after_bias_and_penalties_is_reported(device, settings):
    sampler = make_sampler(VOCAB, device)
    requests = [add(sampler, [3], **path, **settings) for path in PATHS]
    state = step(sampler, requests, peaks([3] * len(PATHS)) * 3e36)
    assert state.outputs.errors.tolist() == [RowError.ADJUSTED_NOT_FINITE] * len(PATHS)


def extreme_rows(kind, dtype, rows):
    info, levels = torch.finfo(dtype), make_logits("tied", rows, VOCAB).double()
    if kind == "denormal":
        return (levels * info.smallest_normal / 16).to(dtype)
    if kind == "lowest":
        return torch.full((rows, VOCAB), info.min, dtype=dtype)
    return (levels.clamp(min=-2) / 2 * info.max).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["denormal", "largest", "lowest"])
def test_extreme_values_keep_their_order(device, kind, dtype):
    sampler, logits = make_sampler(VOCAB, device), extreme_rows(kind, dtype, 2)
    greedy, drawn = add(sampler), add(sampler, top_k=200, return_kept_ids=True)
    step(sampler, [greedy, drawn], logits)
    order = logits.double().argsort(descending=True, stable=True)
    assert greedy.outputs[0].token_ids == order[0, :1].tolist()
    assert drawn.outputs[0].kept_sets[0].ids == order[1, :200].tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["denormal", "largest", "lowest"])
def test_extreme_values_give_the_references_tokens(kernel_device, kind, dtype):
    twins = Twins(VOCAB, kernel_device)
    for settings in [*filters(VOCAB), {"temperature": 1e-4}, {"temperature": 1e-4, "top_p": 0.6}]:
        twins.add(settings | {"logprobs": 1})
    twins.step(extreme_rows(kind, dtype, len(twins.requests)))


def _offset(logits, by):
    storage = logits.new_full((len(logits), VOCAB + 11), math.nan)
    storage[:, by : by + VOCAB] = logits
    return storage[:, by : by + VOCAB]


VIEWS = {
    "offset_1": lambda logits: _offset(logits, 1),
    "offset_7": lambda logits: _offset(logits, 7),
    "nan_padding": lambda logits: torch.nn.functional.pad(logits, (0, 53), value=math.nan),
    "transposed": lambda logits: logits.T.contiguous().T,
    "every_other_row": lambda logits: logits.repeat_interleave(2, 0)[::2],
    "every_other_column": lambda logits: logits.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda logits: logits[:1].expand(len(logits), -1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_tokens_of_their_copies(device, view, dtype):
    logits = make_logits("real", len(PATHS), VOCAB, dtype)
    logits[:, [0, -1]] = 17
    logits = VIEWS[view](logits.to(device))
    before = logits.clone()

    def tokens(device, logits):
        sampler = make_sampler(VOCAB, device)
        return step(sampler, [add(sampler, **path) for path in PATHS], logits).new_tokens.tolist()

    assert tokens(device, logits) == tokens("cpu", before[:, :VOCAB].contiguous())
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


def test_empty_batches(device):
    sampler, logits = make_sampler(VOCAB, device, max_draft_len=2), torch.empty(0, VOCAB)
    request = add(sampler)
    assert step(sampler, [], logits).new_tokens.tolist() == []
    assert raw_step(sampler, logits, []).counts.tolist() == []
    assert raw_step(sampler, logits, [], draft_ids=ints([], device).view(0, 2)).counts.tolist() == []
    assert step(sampler, [request], peaks([4])).new_tokens.tolist() == [4]


@pytest.mark.parametrize("slot", [-1, -(2**31), 64, 2**31 - 1, 63], ids=str)
def test_a_slot_out_of_range_or_empty_is_padding(device, slot):
    sampler = make_sampler(VOCAB, device)
    out = raw_step(sampler, peaks([4, 5]), [slot, *add(sampler).slots])
    assert (out.new_tokens.tolist(), out.counts.tolist(), out.errors.tolist()) == ([0, 5], [0, 1], [0, 0])


@pytest.mark.parametrize("row", [-1, -(2**31), 2, 2**31 - 1])
def test_a_logits_row_out_of_range_fails_its_sequence(device, row):
    sampler = make_sampler(VOCAB, device)
    slots = [*add(sampler).slots, *add(sampler).slots]
    out = raw_step(sampler, peaks([4, 5]), slots, logits_rows=ints([row, 0], device))
    assert (out.new_tokens.tolist(), out.errors.tolist()) == ([0, 4], [RowError.MISPLACED, 0])
    assert out.finish_reasons.tolist() == [FinishReason.ERROR, 0]


def test_drafts_whose_rows_run_past_the_logits_fail_where_they_do(device):
    sampler = make_sampler(VOCAB, device, max_draft_len=3)
    inputs = {"logits_rows": ints([0], device), "draft_ids": ints([[4, 5, 6]], device)}
    out = raw_step(sampler, peaks([4, 5]), add(sampler).slots, **inputs)
    assert (out.accepted_tokens.tolist(), out.errors.tolist()) == ([[4, 5, -1, -1]], [RowError.MISPLACED])


@pytest.mark.parametrize("parents", [[0, 0], [1, 0], [-2, 0], [2**31 - 1, -(2**31)]], ids=str)
def test_drafts_whose_parents_make_no_tree_are_ignored(device, parents):
    sampler = make_sampler(VOCAB, device, max_draft_len=2)
    inputs = {"draft_ids": ints([[4, 4]], device), "draft_parents": ints([parents], device)}
    out = raw_step(sampler, peaks([4, 4, 4]), add(sampler).slots, **inputs)
    assert out.accepted_tokens.tolist() == [[4, -1, -1]]


@pytest.mark.parametrize("index", [1, -2, 2**31 - 1])
def test_a_processed_row_out_of_range_is_ignored(device, index):
    sampler = make_sampler(VOCAB, device)
    inputs = {"processed_logits": peaks([9]).to(device), "processed_rows": ints([index, 0], device)}
    out = raw_step(sampler, peaks([4, 5]), [*add(sampler).slots, *add(sampler).slots], **inputs)
    assert out.new_tokens.tolist() == [4, 9]


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_slot_given_many_times_harms_no_other(device, drafts):
    sampler = make_sampler(VOCAB, device, max_seq_len=8, max_draft_len=2)
    twice, other = add(sampler, top_k=5, frequency_penalty=0.1), add(sampler)
    inputs = {"draft_ids": ints([[4] * drafts] * 21, device)} if drafts else {}
    logits = peaks([4] * 20 * (1 + drafts) + [5] * (1 + drafts))
    for _ in range(6):
        out = raw_step(sampler, logits, twice.slots * 20 + other.slots, **inputs)
        assert all(0 <= token < VOCAB for token in out.new_tokens.tolist())
        assert (out.new_tokens[-1].item(), out.finish_reasons[-1].item()) == (5, 0)
    sampler.cancel(twice)
    assert raw_step(sampler, peaks([6]), add(sampler).slots).new_tokens.tolist() == [6]


@pytest.mark.parametrize("beams", [[0], [0, 1], [1, 2], [2, 1, 0], [0, 0, 0], [0, 2, 1]], ids=str)
def test_part_of_a_beam_request_is_refused_and_changes_nothing(device, beams):
    sampler = make_sampler(VOCAB, device, max_beam_width=3)
    request, other = add(sampler, use_beam_search=True, n=3), add(sampler)
    out = raw_step(sampler, peaks([4] * (len(beams) + 1)), [*(request.slots[at] for at in beams), *other.slots])
    assert out.errors.tolist() == [RowError.MISPLACED] * len(beams) + [0]
    assert out.counts.tolist() == [0] * len(beams) + [1]

    indirection = ints([[7, 7]], device)
    sampler.trace_beams(slots_of(sampler, [request])[beams], indirection)
    assert indirection.tolist() == [[-1, -1]]
    assert raw_step(sampler, peaks([4] * 3), request.slots).new_tokens.tolist() == [4, 0, 1]
