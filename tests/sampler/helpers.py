"""Ways to read a distribution out of a sampler: from its processed logprobs, or by drawing from it."""

import math

import numpy as np
import torch

from tests.support import add, decode, make_sampler, step
from trt_sampler import Request, SamplingParams, StepInputs

INF, NAN = math.inf, math.nan
# Records without room for long lists, for samplers with thousands of slots.
SMALL_RECORDS = {"max_logit_bias": 8, "max_stop_words": 8, "max_bad_words": 8, "max_word_tokens": 16}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_logits(*shape, scale=2.0, seed=0):
    return scale * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def resume(sampler, prompt=(0,), output=(), processors=None, **params):
    """Adds a request that has already generated `output`."""
    request = Request(prompt, SamplingParams(**params), output_ids=output, logits_processors=processors)
    sampler.add_request(request)
    return request


def tokens_of(request):
    return request.outputs[0].token_ids


def run_alone(device, model, vocab_size, prompt=(0,), **params):
    """The finished request, from a sampler that never held another."""
    sampler = make_sampler(vocab_size, device)
    return decode(sampler, [add(sampler, prompt, **params)], model)[0]


def emit(device, tokens, vocab_size=8, prompt=(0,), **params):
    """Offers a greedy request these tokens in turn, with the last id as second best. Returns its output."""
    sampler = make_sampler(vocab_size, device)
    request = add(sampler, prompt, **params)
    for token in tokens:
        if not request.finished:
            row = torch.zeros(1, vocab_size)
            row[0, -1], row[0, token] = 1, 2
            step(sampler, [request], row)
    return request.outputs[0]


def final_probs(device, row, prompt=(0,), output=(), bitmask=None, max_seq_len=128, **params):
    """The distribution that one row is drawn from, in float64, by token id."""
    row = torch.as_tensor(row, dtype=None if isinstance(row, torch.Tensor) else torch.float32)
    sampler = make_sampler(len(row), device, max_logprob_token_ids=len(row), max_seq_len=max_seq_len)
    params = {
        "temperature": 1.0,
        "logprobs_mode": "processed",
        "logprob_token_ids": range(len(row)),
        **params,
    }
    request = resume(sampler, prompt, output, **params)
    step(sampler, [request], row[None], bitmask=bitmask)
    assert request.error is None
    return np.exp(list(request.outputs[0].named_logprobs[-1].values()))


def assert_probs(actual, expected, tolerance=1e-4):
    """Close, and zero for exactly the same tokens."""
    expected = np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual > 0, expected > 0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def step_inputs(sampler, requests, logits, **fields):
    slots = [slot for request in requests for slot in request.slots]
    return StepInputs(logits=logits, slots=ints(slots, sampler.device), host_slots=slots, **fields)


def draw_steps(sampler, batch, steps):
    """Steps on the same logits again and again. Returns the tokens, int64 [steps, entries], on the host."""
    out = sampler.make_outputs(len(batch.slots), scores=False)
    tokens = torch.empty(steps, len(batch.slots), dtype=torch.int32, device=sampler.device)
    for row in tokens:
        sampler.step(batch, out)
        row.copy_(out.new_tokens)
    assert out.counts.tolist() == [1] * len(batch.slots), "a sequence ended early"
    return tokens.cpu().long()


def count_draws(device, backend, row, samples, steps, prompt=(0,), **params):
    """How often each token is drawn from `row`, by `samples` samples of one request in `steps` steps."""
    sampler = make_sampler(
        len(row),
        device,
        backend=backend,
        max_num_sequences=samples,
        max_seq_len=len(prompt) + steps,
        **SMALL_RECORDS,
    )
    request = add(sampler, prompt, n=samples, **{"temperature": 1.0, **params})
    batch = step_inputs(sampler, [request], row.to(device).expand(samples, -1))
    return draw_steps(sampler, batch, steps).flatten().bincount(minlength=len(row))


def allow(rows, vocab_size):
    """A grammar bitmask with these ids allowed in each row."""
    allowed = np.zeros((len(rows), -(-vocab_size // 32) * 32), bool)
    for row, ids in zip(allowed, rows, strict=True):
        row[list(ids)] = True
    return torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))


def capture(sampler, batch, out):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampler.step(batch, out)
    return graph


# Requests over a vocabulary of 50 or more, which between them use every setting that keeps state.
MIXED_SETTINGS = {
    "greedy": {},
    "filters": {"temperature": 0.9, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    "penalties": {
        "temperature": 1.0,
        "repetition_penalty": 1.6,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.7,
    },
    "bias": {"top_k": 9, "logit_bias": {3: 4.0, 7: -INF}, "logprobs": 3},
    "bans": {
        "temperature": 1.5,
        "allowed_token_ids": range(6),
        "no_repeat_ngram_size": 2,
        "bad_token_ids": [[1, 2]],
    },
    "stops": {
        "temperature": 3.0,
        "allowed_token_ids": range(4),
        "stop_token_ids": [[1, 2]],
        "end_id": 3,
        "min_tokens": 5,
    },
    "decay": {
        "top_p": 0.95,
        "top_p_decay": 0.7,
        "top_p_min": 0.3,
        "top_p_reset_ids": range(10),
        "return_kept_ids": True,
    },
    "samples": {"temperature": 1.0, "n": 2, "best_of": 3, "end_id": range(10)},
}
