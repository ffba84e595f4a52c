"""Several samples of one request, and the seeds behind every sample."""

import pytest
import torch

from tests.sampler.helpers import MIXED_SETTINGS, NAN, draw_steps, run_alone, step_inputs, tokens_of
from tests.statistics import assert_follows
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import FinishReason

VOCAB = 50
MODEL = toy_model(VOCAB)
SAMPLED = {"temperature": 1.0, "max_tokens": 8}


def sequences(request):
    return [output.token_ids for output in request.outputs]


def test_samples_are_independent(device, backend):
    sampler = make_sampler(3, device, backend=backend, max_seq_len=512)
    batch = step_inputs(sampler, [add(sampler, temperature=1, n=2)], torch.zeros(2, 3, device=device))
    first, second = draw_steps(sampler, batch, 400).T
    assert_follows((3 * first + second).bincount(minlength=9), [1] * 9)
    assert_follows((3 * first[::2] + first[1::2]).bincount(minlength=9), [1] * 9)


def test_more_samples_leave_the_first_ones_as_they_were(device):
    one, two, four = (sequences(run_alone(device, MODEL, VOCAB, seed=4, n=n, **SAMPLED)) for n in (1, 2, 4))
    assert (one, two) == (four[:1], four[:2])
    assert len(set(map(tuple, four))) == 4


def test_samples_end_one_by_one_and_a_bad_row_ends_only_its_own(device, backend):
    sampler = make_sampler(3, device, backend=backend, max_num_sequences=4)
    request = add(sampler, temperature=0.01, n=3, end_id=2)
    step(sampler, [request], [[0, 9, 0], [9, 0, 0], [0, 0, 9]])
    assert (request.num_rows, request.live_samples, request.row_prefixes()) == (2, [0, 1], [[0, 1], [0, 0]])
    step(sampler, [request], [[NAN] * 3, [0, 9, 0]])
    assert (request.live_samples, request.finished, sampler.num_free_slots) == ([1], False, 1)
    step(sampler, [request], [[0, 0, 9]])
    assert [(output.index, output.token_ids, output.finish_reason) for output in request.outputs] == [
        (0, [1], FinishReason.ERROR),
        (1, [0, 1, 2], FinishReason.END_ID),
        (2, [2], FinishReason.END_ID),
    ]
    assert (request.finished, request.num_rows, sampler.num_free_slots) == (True, 0, 4)
    assert "NaN" in request.error


@pytest.mark.parametrize("scores", [{}, {"logprobs": 0, "logprobs_mode": "processed"}], ids=str)
def test_best_of_chooses_by_the_sum_of_raw_logprobs(device, scores):
    params = {"seed": 4, "temperature": 2.0, "top_k": 3, "max_tokens": 4}
    everything = run_alone(device, MODEL, VOCAB, n=12, logprobs=0, **params).outputs
    ranked = sorted(everything, key=lambda output: -output.cumulative_logprob)
    best = run_alone(device, MODEL, VOCAB, n=5, best_of=12, **params, **scores)
    assert sequences(best) == [output.token_ids for output in ranked[:5]]


def test_best_of_puts_a_failed_sample_last(device):
    sampler = make_sampler(2, device)
    request = add(sampler, temperature=1, best_of=2, max_tokens=1)
    step(sampler, [request], [[NAN, 0], [0, 0]])
    (output,) = request.outputs
    assert (output.index, output.finish_reason) == (1, FinishReason.LENGTH)
    assert output.cumulative_logprob == pytest.approx(-0.6931, abs=1e-4)


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_seeded_requests_give_in_any_batch_what_they_give_alone_on_the_cpu(device, backend, order):
    mixes = [{"seed": seed, "max_tokens": 8, **params} for seed, params in enumerate(MIXED_SETTINGS.values())]
    sampler = make_sampler(VOCAB, device, backend=backend)
    unseeded, requests = add(sampler, **SAMPLED), [add(sampler, **params) for params in mixes]
    decode(sampler, [unseeded, *requests][::order], MODEL)
    assert list(map(sequences, requests)) == [sequences(run_alone("cpu", MODEL, VOCAB, **params)) for params in mixes]


def derived_seeds(seed):
    sampler = make_sampler(VOCAB, seed=seed)
    return [add(sampler, **SAMPLED).seed for _ in range(3)]


def test_derived_seeds_follow_args_seed_and_the_order_of_admission():
    assert derived_seeds(5) == derived_seeds(5)
    assert len({*derived_seeds(5), *derived_seeds(6), *derived_seeds(None), *derived_seeds(None)}) == 12


def test_refused_and_resumed_requests_use_up_no_derived_seed():
    sampler = make_sampler(VOCAB, seed=5)
    first = add(sampler, **SAMPLED)
    with pytest.raises(ValueError, match="end_id"):
        add(sampler, end_id=VOCAB)
    sampler.preempt(first)
    sampler.add_request(first)
    assert [first.seed, add(sampler, **SAMPLED).seed] == derived_seeds(5)[:2]


def test_unseeded_request_can_be_replayed_from_its_seed(device):
    sampler = make_sampler(VOCAB, device, seed=None)
    first, second = decode(sampler, [add(sampler, **SAMPLED) for _ in range(2)], MODEL)
    assert tokens_of(run_alone(device, MODEL, VOCAB, seed=second.seed, **SAMPLED)) == tokens_of(second)
    assert first.seed != second.seed


def test_all_64_bits_of_a_seed_count(device):
    low, high, negative, wrapped = (
        tokens_of(run_alone(device, MODEL, VOCAB, seed=seed, **SAMPLED)) for seed in (1, 1 + 2**63, -1, 2**64 - 1)
    )
    assert low != high
    assert negative == wrapped
