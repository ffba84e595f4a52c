"""The tensor-level step: slots and logits in, tokens out."""

import pytest
import torch

from tests.sampler.helpers import MIXED_SETTINGS, NAN, draw_steps, ints, random_logits, run_alone, step_inputs
from tests.support import add, make_sampler
from trt_sampler import FinishReason, StepInputs, StepOutputs
from trt_sampler.layout import RowError


def favouring(tokens, device, vocab_size=8):
    return 9 * torch.eye(vocab_size, device=device)[tokens]


@pytest.mark.parametrize("name", [name for name in MIXED_SETTINGS if name not in ("stops", "samples")])
def test_step_gives_the_tokens_of_the_request_layer(device, name):
    params, logits = {"seed": 2, "max_tokens": 6, **MIXED_SETTINGS[name]}, random_logits(1, 50)
    sampler = make_sampler(50, device)
    request = add(sampler, **params)
    tokens = draw_steps(sampler, step_inputs(sampler, [request], logits.to(device)), 6)
    assert tokens[:, 0].tolist() == run_alone(device, lambda prefixes: logits, 50, **params).outputs[0].token_ids
    assert request.outputs[0].token_ids == []


@pytest.mark.parametrize(
    "padding", [-1, -7, 63, 64, 2**31 - 1], ids=["-1", "negative", "unused", "one past", "far past"]
)
def test_padding_entry_gets_token_0_whatever_its_logits(device, backend, padding):
    sampler = make_sampler(8, device, backend=backend)
    slots = [padding, *add(sampler, temperature=0.01).slots, padding, *add(sampler).slots]
    logits = favouring([1, 2, 3, 4], device)
    logits[2] = NAN
    out = sampler.make_outputs(4)
    out.new_tokens.fill_(-5)
    out.status.fill_(-5)
    sampler.step(StepInputs(logits=logits, slots=ints(slots, device), host_slots=slots), out)
    assert (out.new_tokens.tolist(), out.counts.tolist()) == ([0, 2, 0, 4], [0, 1, 0, 1])
    assert out.errors.tolist() == out.finish_reasons.tolist() == [0] * 4


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("drafts", [0, 2])
def test_a_smaller_batch_writes_the_first_entries_of_the_outputs_and_no_others(device, drafts, size):
    def run(room):
        sampler = make_sampler(8, device, max_draft_len=drafts)
        settings = {"top_k": 3, "logprobs": 2, "return_kept_ids": True}
        slots = [add(sampler, max_tokens=1 + entry, **settings).slots[0] for entry in range(size)]
        out = sampler.make_outputs(room, num_drafts=drafts)
        parts = [out.new_tokens, out.status.T, out.scores, out.kept_ids, out.beams]
        parts += [out.accepted_tokens, out.accepted_nodes] if drafts else []
        for part in parts:
            part.fill_(-5)
        logits = favouring([3] * size * (1 + drafts), device)
        draft_ids = ints([3] * size * drafts, device).view(size, drafts) if drafts else None
        sampler.step(StepInputs(logits=logits, slots=ints(slots, device), draft_ids=draft_ids), out)
        assert out.counts[:size].tolist() == [min(1 + entry, 1 + drafts) for entry in range(size)]
        return parts

    for exact, larger in zip(run(size), run(5), strict=True):
        assert larger[: len(exact)].equal(exact)
        assert (larger[len(exact) :] == -5).all()


@pytest.mark.gpu
def test_graphs_of_several_batch_sizes_share_their_outputs():
    sampler = make_sampler(8, "cuda")
    slots = ints([add(sampler, max_tokens=most).slots[0] for most in (2, 9, 1)], "cuda")
    logits, out = favouring([1, 2, 3], "cuda"), sampler.make_outputs(4)
    graphs = {size: torch.cuda.CUDAGraph() for size in (1, 3)}
    for size, graph in graphs.items():
        with torch.cuda.graph(graph):
            sampler.step(StepInputs(logits=logits[:size], slots=slots[:size]), out)
    for size, reasons in ((1, [0]), (3, [FinishReason.LENGTH, 0, FinishReason.LENGTH])):
        graphs[size].replay()
        assert (out.new_tokens[:size].tolist(), out.finish_reasons[:size].tolist()) == ([1, 2, 3][:size], reasons)


def test_logits_rows_picks_rows_out_of_a_larger_tensor(device, backend):
    sampler = make_sampler(8, device, backend=backend)
    requests = [add(sampler), add(sampler, temperature=0.01), add(sampler)]
    batch = step_inputs(sampler, requests, favouring(list(range(8)), device), logits_rows=ints([7, 2, 2], device))
    assert draw_steps(sampler, batch, 1).tolist() == [[7, 2, 2]]


def test_bitmask_goes_by_logits_row(device, backend):
    sampler = make_sampler(8, device, backend=backend)
    requests = [add(sampler, temperature=0.01), add(sampler)]
    rows, bitmask = ints([2, 0], device), ints([[1 << 4], [-1], [1 << 6]], device)
    batch = step_inputs(sampler, requests, favouring([1, 1, 1], device), logits_rows=rows, bitmask=bitmask)
    assert draw_steps(sampler, batch, 1).tolist() == [[6, 4]]


@pytest.mark.parametrize("row", [-1, 2, 2**31 - 1])
def test_logits_row_out_of_range_fails_its_entry_alone(device, backend, row):
    sampler = make_sampler(8, device, backend=backend)
    requests, out = [add(sampler, temperature=0.01) for _ in range(2)], sampler.make_outputs(2)
    sampler.step(step_inputs(sampler, requests, favouring([3, 4], device), logits_rows=ints([row, 1], device)), out)
    assert (out.new_tokens.tolist(), out.errors.tolist()) == ([0, 4], [RowError.MISPLACED, 0])


def test_finish_is_reported_once_and_the_slot_then_idles(device, backend):
    sampler = make_sampler(8, device, backend=backend)
    endings = ({"end_id": 3}, {"stop_token_ids": [3]}, {"max_tokens": 1}, {}, {})
    requests = [add(sampler, temperature=0.01, **params) for params in endings]
    logits = favouring([3] * 5, device)
    logits[3, 0] = NAN
    batch, out = step_inputs(sampler, requests, logits), sampler.make_outputs(5)
    sampler.step(batch, out)
    reasons = [FinishReason.END_ID, FinishReason.STOP_WORDS, FinishReason.LENGTH, FinishReason.ERROR, 0]
    assert (out.finish_reasons.tolist(), out.counts.tolist()) == (reasons, [1, 1, 1, 0, 1])
    assert out.errors.tolist() == [0, 0, 0, RowError.RAW_NOT_FINITE, 0]
    sampler.step(batch, out)
    assert (out.finish_reasons.tolist(), out.counts.tolist()) == ([0] * 5, [0, 0, 0, 0, 1])
    assert out.new_tokens.tolist() == [0, 0, 0, 0, 3]


def test_scores_come_as_tensors(device):
    sampler = make_sampler(4, device)
    request = add(
        sampler,
        bad_token_ids=[0],
        logprobs=2,
        logprob_token_ids=[3],
        return_entropy=True,
        return_kept_ids=True,
    )
    out = sampler.make_outputs(1)
    sampler.step(step_inputs(sampler, [request], torch.tensor([[2.0, 1, 0, -1]], device=device)), out)
    floats = torch.cat([out.logprobs, out.top_logprobs[0, :2], out.named_logprobs[0, :1], out.entropies])
    assert floats.tolist() == pytest.approx([-1.4402, -0.4402, -1.4402, -3.4402, 0.9475], abs=1e-4)
    assert (out.ranks.tolist(), out.top_ids[0, :2].tolist()) == ([2], [0, 1])
    assert (out.kept_counts.tolist(), out.kept_ids[0, :3].tolist()) == ([1], [1, -1, -1])


def test_new_tokens_is_the_only_output_needed(device):
    sampler = make_sampler(8, device)
    request = add(sampler, logprobs=5, return_kept_ids=True)
    out = StepOutputs(new_tokens=ints([-1], device))
    sampler.step(step_inputs(sampler, [request], favouring([6], device)), out)
    assert out.new_tokens.tolist() == [6]
    with pytest.raises(ValueError, match="no scores"):
        out.logprobs.tolist()


@pytest.mark.parametrize(
    "view",
    [
        lambda logits: logits.T.contiguous().T,
        lambda logits: logits.repeat_interleave(2, 0)[::2],
        lambda logits: torch.cat([logits[:, :1], logits], 1)[:, 1:],
    ],
    ids=["transposed", "every other row", "unaligned"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_logits_may_have_any_strides_and_are_never_written(device, view, dtype):
    logits = random_logits(len(MIXED_SETTINGS) + 2, 50).to(device, dtype)
    viewed, tokens = view(logits.clone()), []
    for given in (logits.clone(), viewed):
        sampler = make_sampler(50, device)
        requests = [add(sampler, **params) for params in MIXED_SETTINGS.values()]
        tokens.append(draw_steps(sampler, step_inputs(sampler, requests, given), 1).tolist())
    assert tokens[0] == tokens[1]
    assert torch.equal(viewed, logits)


def test_flashinfer_backend_needs_the_slots_on_the_host():
    sampler = make_sampler(8, backend="flashinfer")
    batch = StepInputs(logits=favouring([1], "cpu"), slots=ints(add(sampler).slots, "cpu"))
    with pytest.raises(ValueError, match="host_slots"):
        sampler.step(batch, sampler.make_outputs(1))


@pytest.mark.parametrize(
    ("params", "routed"),
    [
        (
            {"top_k": 5, "top_p": 0.9, "end_id": 1, "stop_token_ids": [[2, 3]], "logprobs_mode": "tempered"},
            True,
        ),
        *(
            (params, False)
            for params in (
                {"top_k": 1},
                {"seed": 1},
                {"min_p": 0.1},
                {"top_p_decay": 0.5},
                {"logit_bias": {1: 1}},
                {"embedding_bias": torch.zeros(8)},
                {"presence_penalty": 1},
                {"bad_token_ids": [1]},
                {"allowed_token_ids": [1]},
                {"no_repeat_ngram_size": 2},
                {"min_tokens": 1},
                {"logprobs": 0},
                {"return_entropy": True},
                {"return_kept_ids": True},
                {"best_of": 2},
            )
        ),
    ],
    ids=str,
)
def test_flashinfer_backend_draws_only_the_plain_rows(device, mocker, params, routed):
    sampler = make_sampler(8, device, backend="flashinfer")
    draw = mocker.spy(sampler.core._router._drawer, "draw")
    requests = [add(sampler, temperature=1, **params), add(sampler, temperature=0.01)]
    rows = requests[0].num_rows + 1
    tokens = draw_steps(sampler, step_inputs(sampler, requests, favouring([5] * rows, device)), 1)
    assert (len(draw.call_args.args[0]), tokens[0, -1]) == (1 + routed, 5)
