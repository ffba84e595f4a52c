"""A long run through the request layer. Exits with 1 on a wrong token, or if memory grows in its second half.

Requests with random settings come and go, steps overlap, and 1% of the rows are poisoned. Some requests are
replayed alone on the CPU reference; others are cancelled or preempted. Writes soak.json.
"""

import json
import math
import mmap
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.results import hardware
from tests.cases import make_logits, random_params
from tests.support import make_sampler, step
from trt_sampler import Request

POOL_ROWS = 1200
POISON_EVERY = 100
SETTINGS = 1024
BEAM_SHARE = 0.02
WIDEST = 3  # samples or beams of one request
DRAFTS = 2
EVENT_EVERY = 32  # steps between a draft, a cancellation or a preemption
MEMORY_READINGS = 10
# Caches and allocators round their sizes. A leak of 17 bytes a step passes this in half a million steps.
ALLOWED_GROWTH = {"host": 8 * 2**20, "device": 2 * 2**20}


class Soak:
    """A step's logits are consecutive rows of a fixed pool, so a row's number is all that a replay needs."""

    def __init__(self, device, vocab, batch, replay_every, seed):
        self._rng = rng = random.Random(seed)
        self._vocab, self._batch, self._replay_every = vocab, batch, replay_every
        limits = {"max_seq_len": 256, "max_draft_len": DRAFTS, "max_beam_width": WIDEST}
        self._sampler = make_sampler(vocab, device, max_num_sequences=batch * WIDEST, **limits)
        self._reference = make_sampler(vocab, "cpu", max_num_sequences=WIDEST, **limits)
        self._host_pool = _make_pool(vocab, rng)
        self._pool, self._best = self._host_pool.to(device), self._host_pool.argmax(1).tolist()
        self._settings = [
            random_params(
                rng,
                vocab,
                ids=range(8, min(vocab, 200)),
                max_samples=WIDEST if rng.random() < 0.2 else 1,
                max_beams=WIDEST if rng.random() < BEAM_SHARE else 0,
                max_tokens=rng.randint(1, 200),
            )
            for _ in range(SETTINGS)
        ]
        self._running, self._in_flight = [], None
        self._logs = {}  # for each request to replay: every step's first row, live samples and drafts
        self.counts, self.wrong = Counter(), []

    def step(self):
        sampler, running, rng = self._sampler, self._running, self._rng
        while len(running) < self._batch:
            self._admit()
        first = rng.randrange(POOL_ROWS - self._batch * WIDEST - DRAFTS)
        self.counts["steps"] += 1
        if self.counts["steps"] % EVENT_EVERY == 0:
            self._disturb(first)
        row = first
        for request in running:
            if request in self._logs:
                self._logs[request].append((row, request.live_samples, request.draft_ids))
            row += request.num_rows
        earlier, self._in_flight = self._in_flight, sampler.sample_async(running, self._pool[first:row])
        if earlier is not None:
            sampler.update_requests(earlier)
        for request in [request for request in running if request.finished]:
            self._retire(request)

    def memory(self):
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        on_device = torch.cuda.memory_reserved() if self._pool.is_cuda else 0
        return {"host": resident_pages * mmap.PAGESIZE, "device": on_device}

    def _admit(self):
        rng = self._rng
        request = Request([rng.randrange(self._vocab)] * 2 + [9, 10], rng.choice(self._settings))
        self._sampler.add_request(request)
        self._running.append(request)
        self.counts["requests"] += 1
        if self.counts["requests"] % self._replay_every == 0:
            self._logs[request] = []

    def _disturb(self, first):
        request, event = self._running[0], self._rng.choice(["drafted", "drafted", "cancelled", "preempted"])
        if event == "drafted" and request.params.num_slots == 1 and not request.params.use_beam_search:
            request.draft_ids = self._best[first : first + DRAFTS]
        elif event == "drafted" or request in self._logs:
            return
        elif event == "cancelled":
            self._sampler.cancel(request)
        else:
            self._sampler.preempt(request)
            self._sampler.add_request(request)
        self.counts[event] += 1

    def _retire(self, request):
        self._running.remove(request)
        self.counts["failed on a bad row"] += request.error is not None
        if (log := self._logs.pop(request, None)) is not None:
            found, expected = _outcome(request), _outcome(self._replay(request, log))
            self.counts["requests replayed"] += 1
            self.counts["tokens replayed"] += sum(len(tokens) for tokens, _ in expected)
            if found != expected:
                self.wrong.append(f"{found}, not {expected}, with seed {request.seed} and {request.params}")

    def _replay(self, request, log):
        twin = Request(request.prompt_ids, request.params)
        twin.seed = request.seed
        self._reference.add_request(twin)
        for row, samples, drafts in log:
            if twin.finished or not set(twin.live_samples) <= set(samples):
                break
            twin.draft_ids = drafts
            # A sample that finished in a step still in flight kept its row for one step more.
            places = [samples.index(s) for s in twin.live_samples] if len(samples) > 1 else range(twin.num_rows)
            step(self._reference, [twin], self._host_pool[[row + place for place in places]])
        self._reference.cancel(twin)
        return twin


def _make_pool(vocab, rng):
    patterns = ("real", "real", "real", "clustered", "tied", "peaked")
    parts = [
        make_logits(name, POOL_ROWS // len(patterns), vocab, torch.bfloat16, at) for at, name in enumerate(patterns)
    ]
    pool = torch.cat(parts)[rng.sample(range(POOL_ROWS), POOL_ROWS)]
    for at, row in enumerate(pool[POISON_EVERY // 2 :: POISON_EVERY]):
        if at % 3:
            row[rng.randrange(vocab)] = (math.nan, math.inf)[at % 3 - 1]
        else:
            row.fill_(-math.inf)
    return pool


def _outcome(request):
    return [(output.token_ids, output.finish_reason) for output in request.outputs]


def growth(readings):
    """The bytes gained from the middle reading to the last, for each kind of memory past its allowance."""
    middle, last = readings[(len(readings) - 1) // 2], readings[-1]
    return {
        kind: last[kind] - middle[kind] for kind, most in ALLOWED_GROWTH.items() if last[kind] - middle[kind] > most
    }


def main(argv):
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=4, help="requests at a time")
    parser.add_argument("--vocab", type=int, default=4099)
    parser.add_argument("--replay-every", type=int, default=200, help="requests for each one replayed")
    parser.add_argument("--seed", type=int, default=0)
    options = parse(parser, argv)
    torch.set_num_threads(1)  # the reference's rows are too short to share out
    start, readings = time.monotonic(), []
    soak = Soak(options.device, options.vocab, options.batch, options.replay_every, options.seed)
    for done in range(1, options.steps + 1):
        soak.step()
        seconds = time.monotonic() - start
        last = done == options.steps or seconds > options.budget or len(soak.wrong) > 2
        if last or done % max(options.steps // MEMORY_READINGS, 1) == 0:
            readings.append(memory := soak.memory())
            sizes = ", ".join(f"{kind} {size / 1e6:.1f} MB" for kind, size in memory.items())
            print(f"{done:,} steps, {seconds:.0f} s: {sizes}", flush=True)
            record = {"hardware": hardware(options.device), "seconds": round(seconds, 1), **soak.counts}
            record |= {"wrong": soak.wrong, "growth": growth(readings)}
            (options.out / "soak.json").write_text(json.dumps({**record, "memory": readings}, indent=1))
        if last:
            break
    print("; ".join(f"{name}: {value}" for name, value in record.items()))
    return int(bool(soak.wrong or record["growth"]) or not soak.counts["tokens replayed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
