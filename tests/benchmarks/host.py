"""What a step costs apart from the kernel's time: the host's time, memory and launches, and how they scale.

Writes host.json, whose targets `python -m tests.benchmarks` lists with its own.
"""

import cProfile
import ctypes
import gc
import pstats
import random
import sys
import time
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from tests.benchmarks.grid import BATCHES, MAIN_VOCAB
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.results import hardware, ratio
from tests.benchmarks.rows import Rows
from tests.benchmarks.targets import Target, save_targets
from tests.benchmarks.timing import Timer, describe
from tests.benchmarks.workloads import HISTORY, PENALTIES, PROMPT, TOP_K_50, WORKLOADS
from tests.support import make_sampler, no_sync
from trt_sampler import Request, SamplingParams, StepInputs
from trt_sampler.layout import StatusRow

EVERYTHING = {
    **PENALTIES,
    "min_p": 0.01,
    "top_p_decay": 0.99,
    "top_p_min": 0.5,
    "logit_bias": {5: 1.0, 6: -1.0},
    "allowed_token_ids": list(range(200)),
    "bad_token_ids": [7, [8, 9]],
    "no_repeat_ngram_size": 4,
    "stop_token_ids": [[10, 11, 7]],  # like the end id, it needs a bad word, and so never comes
    "end_id": 7,
    "min_tokens": 8,
    "logprob_token_ids": [1, 2, 3],
    "return_entropy": True,
}


class Mix(NamedTuple):
    """unchanged:  for a batch that one request leaves and another joins before each step, the mix that it is held to.
    overlapped: whether a step is still in flight then.
    shuffled:   whether all requests also change places.
    """

    settings: dict
    unchanged: str | None = None
    overlapped: bool = False
    shuffled: bool = False


MIXES = {
    "plain": Mix(TOP_K_50),
    "all-settings": Mix(EVERYTHING),
    "kept-sets": Mix({**TOP_K_50, "return_kept_ids": True}),
    "changing": Mix(TOP_K_50, "plain"),
    "changing-overlapped": Mix(TOP_K_50, "plain", overlapped=True),
    "changing-shuffled": Mix(TOP_K_50, "plain", shuffled=True),
    "changing-all-settings": Mix(EVERYTHING, "all-settings"),
}
LONG_HISTORY = 128_000
LAUNCH_LIMITS = {
    "top-k-50": 1,
    "penalties": 1,
    "mixed": 1,
    "verify": 2,
    "verify-strict": 2,
    "verify-block": 2,
}
MEGABYTE = 1e6
PARTS = ("steps", "admission", "memory", "launches", "scaling")


class Host:
    """Each public method prints its figures and returns its targets."""

    def __init__(self, options):
        self._options, self._device = options, options.device
        self._on_gpu = options.device == "cuda"
        self._timer = Timer(options.device)
        self._rows = Rows(None, options.vocab, options.device)

    def steps(self):
        options, totals = self._options, {}
        with _stubbed_launch() if options.stub else nullcontext():
            sampler = self._sampler(options.vocab, max(options.batches), 8192)
        print(f"sample_async + update_requests, median us, at batch {options.batches}:")
        for name in options.mixes:
            params, requests, times = SamplingParams(**MIXES[name].settings), [], []
            for batch in options.batches:
                requests += [_added(sampler, params) for _ in range(batch - len(requests))]
                run = partial(self._time_steps, sampler, requests, self._rows.logits("real", batch), MIXES[name])
                launch, update = run()
                times.append(f"{launch:.0f}+{update:.0f}")
                totals[name, batch] = launch + update
                if options.profile and batch in (min(options.batches), max(options.batches)):
                    with cProfile.Profile() as profile:
                        run()
                    _print_profile(f"{name} b{batch}", profile, options.steps)
            print(f"  {name}: {' '.join(times)}")
            for request in requests:
                sampler.cancel(request)
        each = [(f"{name} b{batch}", time, 60 + 0.4 * batch) for (name, batch), time in totals.items()]
        changing = [
            (f"{name} b{batch}", ratio(time, totals.get((MIXES[name].unchanged, batch))), 2)
            for (name, batch), time in totals.items()
            if MIXES[name].unchanged
        ]
        return [
            Target("host time of a step, <= 60 us + 0.4 us a request", False, each),
            Target("host time with a batch that changes each step, <= 2x an unchanged one", False, changing),
        ]

    def admission(self):
        sampler, figures = self._sampler(self._options.vocab, 4, LONG_HISTORY + 128), []
        prompt, long = (self._rows.histories(length)[0].tolist() for length in (HISTORY, LONG_HISTORY))
        for name, settings, tokens, output in (
            ("plain", TOP_K_50, prompt, None),
            ("penalties", PENALTIES, prompt, None),
            ("all-settings", EVERYTHING, prompt, None),
            (f"penalties, a prompt of {len(long):,}", PENALTIES, long, None),
            (f"penalties, resumed from {len(long):,}", PENALTIES, PROMPT, long),
        ):
            builds, adds, is_usual = [], [], tokens is prompt
            for _ in range(self._options.steps if is_usual else min(self._options.steps, 5)):
                with Stopwatch(builds):
                    request = Request(tokens, SamplingParams(**settings), output_ids=output)
                with self._no_sync(), Stopwatch(adds):
                    sampler.add_request(request)
                sampler.cancel(request)
            print(f"{name}: add_request {median(adds):.0f} us; building the Request {median(builds):.0f} us")
            figures += [(name, median(adds), 100)] if is_usual else []
        return [Target(f"add_request with a {HISTORY:,}-token prompt, <= 100 us and no sync", False, figures)]

    def memory(self):
        sampler, size = self._sampler_and_size(self._options.vocab, 1024, 8192)
        targets = [Target("state of 1,024 slots of 8,192 tokens, <= 150 MB", False, [("MB", size / MEGABYTE, 150)])]
        if self._on_gpu:
            requests = [_added(sampler, SamplingParams(**PENALTIES)) for _ in range(256)]
            logits = self._rows.logits("real", len(requests))
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            sampler.update_requests(sampler.sample_async(requests, logits))
            share = 100 * (torch.cuda.max_memory_allocated() - before) / logits.nbytes
            targets.append(Target("a step allocates <= 1% of the logits' size", False, [("%", share, 1)]))
        return targets

    def launches(self):
        figures = []
        for name, limit in LAUNCH_LIMITS.items():
            workload = WORKLOADS[name]
            step, _ = Subject(workload, self._rows, 8).prepare(self._rows.inputs(workload, "real", 8, "bf16"))
            step()
            figures.append((name, _graph_nodes(step) if self._on_gpu else None, limit))
        print("launches a step:", ", ".join(f"{name} {count}" for name, count, _ in figures))
        return [Target("one launch a step, and at most two with drafts", False, figures)]

    def scaling(self):
        """With penalties and logprobs, since only they read the history."""
        large = {
            "batch": max(self._options.batches),
            "vocab": 2 * self._options.vocab,
            "history": 4 * HISTORY,
        }
        large_time, large_size = self._cost(**large)
        figures = []
        for axis, value in large.items():
            small_time, small_size = self._cost(**{**large, axis: -(-value // 10)})
            figures += [
                (f"{axis}, time", large_time / small_time, 10),
                (f"{axis}, memory", large_size / small_size, 10),
            ]
        print(f"from a tenth up to {large}:", "; ".join(f"{label} {value:.1f}x" for label, value, _ in figures))
        return [Target("ten times the batch, vocabulary or history, <= 10x the time and memory", False, figures)]

    def _cost(self, batch, vocab, history):
        sampler, size = self._sampler_and_size(vocab, batch, history + 128)
        rows, params = Rows(None, vocab, self._device), SamplingParams(**PENALTIES)
        prompt = rows.histories(history)[0]
        slots = [_added(sampler, params, prompt).slots[0] for _ in range(batch)]
        inputs = StepInputs(
            logits=rows.logits("real", batch),
            slots=torch.tensor(slots, dtype=torch.int32, device=self._device),
        )
        out = sampler.make_outputs(batch)
        microseconds = self._timer.microseconds(lambda: sampler.step(inputs, out))
        require_running(out)
        return microseconds, size

    def _time_steps(self, sampler, requests, logits, mix):
        launches, updates, rng = [], [], random.Random(0)
        in_flight = [sampler.sample_async(requests, logits)] if mix.overlapped else []
        for _ in range(self._options.steps):
            if mix.unchanged:
                leaving = requests.pop(rng.randrange(len(requests)))
                sampler.cancel(leaving)
                requests.append(_added(sampler, leaving.params))
            if mix.shuffled:
                rng.shuffle(requests)
            with Stopwatch(launches):
                in_flight.append(sampler.sample_async(requests, logits))
            if self._on_gpu:
                torch.cuda.synchronize()
            with Stopwatch(updates):
                sampler.update_requests(in_flight.pop(0))
        sampler.drain()
        if any(request.finished for request in requests):
            raise AssertionError("a request has finished, and so cost nothing")
        return median(launches), median(updates)

    def _sampler(self, vocab, slots, length):
        return make_sampler(vocab, self._device, max_num_sequences=slots, max_seq_len=length)

    def _sampler_and_size(self, *args):
        if not self._on_gpu:
            sampler = self._sampler(*args)
            return sampler, sampler.core.table.records.nbytes
        self._sampler(*args)  # FlashInfer's scratch is the process's, and is made with the first sampler
        gc.collect()
        before = torch.cuda.memory_allocated()
        sampler = self._sampler(*args)
        return sampler, torch.cuda.memory_allocated() - before

    def _no_sync(self):
        return no_sync() if self._on_gpu else nullcontext()


class Stopwatch:
    """Appends a block's microseconds to a list. A class, since a generator would add a microsecond."""

    def __init__(self, times):
        self._times = times

    def __enter__(self):
        self._start = time.perf_counter()

    def __exit__(self, *_):
        self._times.append((time.perf_counter() - self._start) * 1e6)


class StubBackend:
    """Launches nothing, and is its own host buffer: each entry emits token 1000 at once."""

    def __init__(self, *_):
        self._results = {}

    def sample(self, inputs, out, given=None):
        self._size = out.new_tokens.shape[0]

    def make_host_buffer(self, size):
        self._room = size
        return self

    def post(self, buffer):
        if self._size not in self._results:
            results = self._results[self._size] = np.zeros(self._room, np.int32)
            results[: self._size] = 1000
            results[self._size :][StatusRow.COUNT * self._size :][: self._size] = 1

    def collect(self):
        return self._results[self._size]

    def wait_for_launches(self, own_stream):
        pass


def _stubbed_launch():
    return mock.patch("trt_sampler.sampler.core.make_backend", StubBackend)


def _added(sampler, params, prompt=PROMPT):
    request = Request(prompt, params)
    sampler.add_request(request)
    return request


def _graph_nodes(call):
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.graph(graph):
        call()
    driver = ctypes.CDLL("libcuda.so.1")
    if error := driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes failed with {error}")
    return count.value


def _print_profile(title, profile, steps):
    own = [(function[2], figures[2]) for function, figures in pstats.Stats(profile).stats.items()]
    top = sorted(own, key=lambda item: -item[1])[:10]
    print(
        f"  profile of {title}, own us a step:",
        "; ".join(f"{name[-40:]} {1e6 * seconds / steps:.1f}" for name, seconds in top),
    )


def main(argv):
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=MIXES)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--vocab", type=int, default=MAIN_VOCAB)
    parser.add_argument("--steps", type=int, default=60, help="for each median")
    parser.add_argument("--stub", action="store_true", help="steps launch nothing: for profiling without a GPU")
    parser.add_argument("--profile", action="store_true", help="print where the steps' time goes")
    options = parse(parser, argv)
    options.batches = sorted(options.batches)
    print(hardware(options.device))
    start, host, targets, failed = time.monotonic(), Host(options), [], False
    for part in options.parts:
        if time.monotonic() - start > options.budget:
            print(f"{part}: out of time")
            continue
        try:
            targets += getattr(host, part)()
        except Exception as error:
            print(f"{part} failed: {describe(error)}")
            targets.append(Target(f"{part}, which failed", False))
            failed = True
        save_targets(options.out / "host.json", targets)
    print("\n".join(["Targets:", *(target.line() for target in targets)]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
