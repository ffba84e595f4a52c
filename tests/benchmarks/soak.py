"""A long run through the request layer. Exits with 1 on a wrong token, or if memory grows in its second half.

Requests with random settings come and go, steps overlap, and 1% of the rows are poisoned. Some have penalties over
a long history. Now and then one gets drafts or other penalties, or is preempted or cancelled. Some are replayed alone
on the CPU reference. Beam searches that part where rounding breaks a tie are counted apart. Writes soak.json.
"""

import json
import math
import mmap
import random
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.results import hardware
from tests.cases import make_logits, random_params
from tests.support import make_sampler, step
from trt_sampler import FinishReason, Request
from trt_sampler.layout import BeamColumn

POOL_ROWS = 1200
POISON_EVERY = 100
SETTINGS = 1024
BEAM_SHARE = 0.02
LONG_SHARE = 0.1
WIDEST = 3  # samples or beams of one request
DRAFTS = 2
EVENT_EVERY = 32  # steps between two events
EVENTS = ("drafted", "drafted", "cancelled", "preempted", "updated")
MEMORY_READINGS = 10
ROUNDING = {"rtol": 1e-6, "atol": 2e-5}  # of a beam's fp32 sum of logprobs
# Caches and allocators round their sizes. A leak of 17 bytes a step passes this in half a million steps.
ALLOWED_GROWTH = {"host": 8 * 2**20, "device": 2 * 2**20}


class Soak:
    """A step's logits are consecutive rows of a fixed pool, so a row's number is all that a replay needs."""

    def __init__(self, device, vocab, batch, replay_every, seed, history):
        self._rng = rng = random.Random(seed)
        self._vocab, self._batch, self._replay_every = vocab, batch, replay_every
        limits = {"max_seq_len": history + 256, "max_draft_len": DRAFTS, "max_beam_width": WIDEST}
        self._sampler = make_sampler(vocab, device, max_num_sequences=batch * WIDEST, **limits)
        self._reference = make_sampler(vocab, "cpu", max_num_sequences=WIDEST, **limits)
        self._host_pool = _make_pool(vocab, rng)
        self._pool, self._best = self._host_pool.to(device), self._host_pool.argmax(1).tolist()
        # Low ids are frequent in it, and are the best tokens of the clustered rows.
        self._text = (vocab * np.random.default_rng(seed).random(history) ** 3).astype(np.int32)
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
        # For each request to replay: its earlier output, and each step's first row, samples, drafts and settings.
        self._logs = {}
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
                self._logs[request][1].append((row, request.live_samples, request.draft_ids, request.params))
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
        prompt, earlier, params = [rng.randrange(self._vocab)] * 2 + [9, 10], (), rng.choice(self._settings)
        if rng.random() < LONG_SHARE:
            self.counts["long histories"] += 1
            text = self._text[rng.randrange(len(self._text)) :]
            prompt, earlier = np.split(text, [rng.randint(1, len(text)) if _is_single(params) else len(text)])
            params = replace(params, **_penalties(rng), max_tokens=len(earlier) + params.max_tokens)
        request = Request(prompt, params, output_ids=earlier)
        self._sampler.add_request(request)
        self._running.append(request)
        self.counts["requests"] += 1
        if self.counts["requests"] % self._replay_every == 0:
            self._logs[request] = earlier, []

    def _disturb(self, first):
        sampler, request, event = self._sampler, self._running[0], self._rng.choice(EVENTS)
        if event == "drafted" and _is_single(request.params):
            request.draft_ids = self._best[first : first + DRAFTS]
        elif event == "updated" and not request.params.use_beam_search:
            sampler.update_params(request, replace(request.params, **_penalties(self._rng)))
        elif event == "cancelled" and request not in self._logs:
            sampler.cancel(request)
        elif event == "preempted":
            sampler.preempt(request)
            sampler.add_request(request)
            if request in self._logs:
                del self._logs[request][1][-1:]  # the step in flight is lost
        else:
            return
        self.counts[event] += 1

    def _retire(self, request):
        self._running.remove(request)
        self.counts["failed on a bad row"] += request.error is not None
        self.counts["ended in a loop"] += any(o.finish_reason is FinishReason.REPETITION for o in request.outputs)
        if request in self._logs:
            earlier, log = self._logs.pop(request)
            twin = self._replay(request, earlier, log)
            found, expected = (_outcome(each, len(earlier)) for each in (request, twin))
            self.counts["requests replayed"] += 1
            self.counts["tokens replayed"] += sum(len(tokens) for tokens, _ in expected)
            if found != expected and request.params.use_beam_search and part_by_rounding(request, twin):
                self.counts["beams parted by rounding"] += 1
            elif found != expected:
                self.wrong.append(f"{found}, not {expected}, with seed {request.seed} and {request.params}")

    def _replay(self, request, earlier, log):
        twin = Request(request.prompt_ids, request.params, output_ids=earlier)
        twin.seed = request.seed
        self._reference.add_request(twin)
        for row, samples, drafts, params in log:
            if twin.finished or not set(twin.live_samples) <= set(samples):
                break
            if params is not twin.params:
                self._reference.update_params(twin, params)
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


def _is_single(params):
    return params.num_slots == 1 and not params.use_beam_search


def _penalties(rng):
    return {
        "repetition_penalty": rng.choice([0.9, 1.0, 1.1, 1.3]),
        "frequency_penalty": rng.choice([-0.001, 0.0, 0.01, 0.4]),
        "presence_penalty": rng.choice([-0.5, 0.7, 0.7, 1.5]),
        "prompt_ignore_length": rng.choice([None, 0, 100]),
        "penalty_last_n": rng.choice([None, None, None, 64, 3000]),
    }


def _outcome(request, start):
    return [(output.token_ids[start:], output.finish_reason) for output in request.outputs]


def part_by_rounding(request, twin):
    """Whether the first beams that differ have the same scores, and some of them reach these by other sums.

    Tokens of one parent with one logprob tie exactly, so their order is no matter of rounding.
    """
    for found, expected in zip(request.internals.beams.steps, twin.internals.beams.steps, strict=False):
        ours, theirs = _candidates(found), _candidates(expected)
        (parent, token), (score, logprob) = ours[:2] == theirs[:2], np.isclose(ours[2:], theirs[2:], **ROUNDING)
        if not (parent & token).all():
            return bool(score.all() and not (parent & logprob).all())
    return False


def _candidates(beam_step):
    """Rows of parents, tokens, scores and logprobs: of the beams that go on, and then of those that end."""
    ints, floats = beam_step.columns.T, beam_step.floats
    running = [beam_step.parents, beam_step.tokens, floats(BeamColumn.CUMULATIVE), floats(BeamColumn.LOGPROB)]
    ended = [ints[BeamColumn.ENDED_PARENT], ints[BeamColumn.ENDED_TOKEN]]
    ended += [floats(BeamColumn.ENDED_CUMULATIVE), floats(BeamColumn.ENDED_LOGPROB)]
    return np.hstack([running, np.where(ints[BeamColumn.ENDED_REASON], ended, 0)])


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
    parser.add_argument("--history", type=int, default=8000, help="the most tokens that a request starts with")
    parser.add_argument("--replay-every", type=int, default=200, help="requests for each one replayed")
    parser.add_argument("--seed", type=int, default=0)
    options = parse(parser, argv)
    torch.set_num_threads(1)  # the reference's rows are too short to share out
    start, readings = time.monotonic(), []
    soak = Soak(options.device, options.vocab, options.batch, options.replay_every, options.seed, options.history)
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
