"""Calls that could be combined into a wrong result. Each pair gives the right one, or is refused."""

import pytest
import torch

from tests.sampler.helpers import ints, resume, run_alone, step_inputs, tokens_of
from tests.support import add, decode, make_sampler, toy_model
from trt_sampler import FinishReason, StepInputs
from trt_sampler.layout import RowError

VOCAB = 12
MODEL = toy_model(VOCAB)
SETTINGS = {"temperature": 1.0, "seed": 4, "frequency_penalty": 0.5, "max_tokens": 9}


def tensor_steps(sampler, request, count):
    """Returns the tokens, which reach no `Request`."""
    prefix, out = list(request.row_prefixes()[0]), sampler.make_outputs(1)
    for _ in range(count):
        sampler.step(step_inputs(sampler, [request], MODEL([prefix]).to(sampler.device)), out)
        prefix += out.new_tokens.tolist()
    return prefix[-count:]


@pytest.mark.parametrize("steps", [3, 9])
def test_preempting_after_tensor_steps_keeps_their_tokens(device, steps):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, **SETTINGS)
    tokens = tensor_steps(sampler, request, steps)
    sampler.preempt(request)
    assert tokens_of(request) == tokens
    if not request.finished:
        sampler.add_request(request)
    decode(sampler, [request], MODEL)
    assert tokens_of(request) == tokens_of(run_alone("cpu", MODEL, VOCAB, **SETTINGS))
    assert request.outputs[0].finish_reason is FinishReason.LENGTH


def test_sample_async_after_tensor_steps_delivers_their_tokens_too(device):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, **SETTINGS)
    tokens = tensor_steps(sampler, request, 3)
    sampler.update_requests(sampler.sample_async([request], MODEL([[0, *tokens]]).to(device)))
    assert tokens_of(request) == tokens_of(run_alone("cpu", MODEL, VOCAB, **SETTINGS))[:4]


def test_beams_that_took_tensor_steps_cannot_be_preempted_silently(device):
    sampler = make_sampler(VOCAB, device, max_beam_width=2)
    request = add(sampler, use_beam_search=True, n=2)
    slots = ints(request.slots, device)
    batch = StepInputs(logits=MODEL([[0]] * len(slots)).to(device), slots=slots)
    sampler.step(batch, sampler.make_outputs(len(slots)))
    sampler.preempt(request)
    assert request.finished
    assert "step" in request.error


def test_a_tensor_step_never_ignores_a_processor(device):
    sampler = make_sampler(VOCAB, device)
    requests = [resume(sampler, processors=[lambda ids, logits: -logits]), add(sampler)]
    batch = step_inputs(sampler, requests, torch.arange(VOCAB, dtype=torch.float32, device=device).repeat(2, 1))
    out = sampler.make_outputs(2)
    with pytest.raises(ValueError, match="processed_rows"):
        sampler.step(batch, out)
    batch.host_slots = None  # then only the device can know
    sampler.step(batch, out)
    assert (out.errors.tolist(), out.new_tokens[1].item()) == ([RowError.UNPROCESSED, 0], VOCAB - 1)
