import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.sampler.helpers import MIXED_SETTINGS, run_alone, tokens_of
from tests.support import add, decode, make_sampler, toy_model

VOCAB = 50
MODEL = toy_model(VOCAB)
MIXES = [{"seed": seed, "max_tokens": 8, **params} for seed, params in enumerate(MIXED_SETTINGS.values())]


def generate(sampler):
    return list(map(tokens_of, decode(sampler, [add(sampler, **params) for params in MIXES], MODEL)))


@pytest.fixture(scope="module")
def expected():
    return [tokens_of(run_alone("cpu", MODEL, VOCAB, **params)) for params in MIXES]


def test_separate_samplers_run_in_parallel_threads(device, backend, expected):
    barrier = threading.Barrier(3)

    def work(sampler):
        barrier.wait()
        return generate(sampler)

    samplers = [make_sampler(VOCAB, device, backend=backend) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, samplers)) == [expected] * 3


@pytest.mark.gpu
def test_threads_build_samplers_at_once_on_new_streams(expected):
    barrier = threading.Barrier(8)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            barrier.wait()
            return generate(make_sampler(VOCAB, "cuda"))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [expected] * 8


def test_one_sampler_passes_from_thread_to_thread(device, expected):
    with ThreadPoolExecutor(1) as admitter, ThreadPoolExecutor(1) as launcher:
        sampler = make_sampler(VOCAB, device)
        requests = [admitter.submit(add, sampler, **params).result() for params in MIXES]
        while running := [request for request in requests if not request.finished]:
            logits = MODEL([prefix for request in running for prefix in request.row_prefixes()]).to(device)
            sampler.update_requests(launcher.submit(sampler.sample_async, running, logits).result())
    assert list(map(tokens_of, requests)) == expected


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("args_seed", [None, 5])
def test_a_forked_cpu_sampler_is_a_copy_that_repeats_its_parents_seeds_only_if_args_has_one(expected, args_seed):
    sampler = make_sampler(VOCAB, seed=args_seed)
    sampler.cancel(add(sampler))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def in_child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        theirs.send((add(sampler).seed, generate(sampler)))

    child = context.Process(target=in_child, daemon=True)
    child.start()
    theirs.close()
    assert ours.poll(60), "the child hangs"
    seed, tokens = ours.recv()
    child.join()
    assert (tokens, sampler.num_free_slots) == (expected, 64)
    assert (add(sampler).seed == seed) == (args_seed is not None)
