"""Whatever an engine does around a request, the request gives what it gives alone on the reference."""

import math
import random
from collections import deque
from functools import partial

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.backends.twins import differences, settings_of, summary
from tests.cases import random_params
from tests.sampler.test_steering import other_params
from tests.support import decode, interrupted, make_sampler, step, toy_model
from trt_sampler import FinishReason, NoFreeSlots, Request, SamplingParams

VOCAB, SLOTS = 37, 12
ARGS = {"max_num_sequences": SLOTS, "max_seq_len": 14, "max_draft_len": 3, "max_beam_width": 4}
LIKELY = [0, 5, 31, 32, 36]
SEEDS = st.integers(0, 2**32)
_noise = toy_model(VOCAB)


def model(prefixes):
    """Favours a few tokens, so that stops and penalties matter, and poisons about one row in forty."""
    logits = _noise(prefixes)
    logits[:, LIKELY] += 4
    logits[logits[:, 1] > 4, 2] = math.nan
    return logits


def flip_after_odd_tokens(token_ids, logits):
    return logits.flip(0) if token_ids[-1] % 2 else logits


def alone(request, params, changes=()):
    """changes: how many tokens come before each, and the new settings or the sample to stop.

    They are made while the twin is preempted, so that its records are written afresh.
    """
    sampler = make_sampler(VOCAB, **ARGS)
    twin = Request(request.prompt_ids, params, logits_processors=request.logits_processors)
    sampler.add_request(twin)
    for count, change in sorted(changes, key=lambda pair: pair[0]):
        while not twin.finished and launched(twin) < count:
            step(sampler, [twin], model(twin.row_prefixes()))
        sampler.preempt(twin)
        (sampler.update_params if isinstance(change, SamplingParams) else sampler.stop)(twin, change)
        if not twin.finished:
            sampler.add_request(twin)
    return decode(sampler, [twin], model)[0]


def launched(request):
    """How many tokens its longest sample has, with those in flight."""
    return max(map(len, request.row_prefixes())) - len(request.prompt_ids)


class Engine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.sampler = make_sampler(VOCAB, device, **ARGS)
        self.expected = {}
        self.stories = {}  # each request's first settings, and the changes since
        self.cancelled = {}  # with what each showed then
        self.in_flight = deque()

    def running(self):
        return [request for request in self.expected if request.slots]

    def waiting(self):
        return [request for request in self.expected if not request.slots and not request.finished]

    def steerable(self):
        return [request for request in self.running() + self.waiting() if not request.params.use_beam_search]

    @initialize(seed=SEEDS)
    def start(self, seed):
        for offset in range(3):
            self.add(seed + offset)

    @rule(seed=SEEDS)
    def add(self, seed):
        rng = random.Random(seed)
        request = Request(
            rng.choices(LIKELY, k=rng.randint(1, 7)),
            random_params(rng, VOCAB, ids=LIKELY, max_samples=3, max_beams=rng.choice([0, 0, 4])),
            logits_processors=[flip_after_odd_tokens] if rng.random() < 0.15 else None,
        )
        self.stories[request] = request.params, []
        self.expected[request] = alone(request, request.params)
        self._admit(request)

    @precondition(running)
    @rule(seed=SEEDS, steps=st.integers(1, 3), overlap=st.booleans())
    def step(self, seed, steps, overlap):
        rng = random.Random(seed)
        for _ in range(steps):
            if len(self.in_flight) == 2:
                self.update()
            batch = [request for request in self.running() if rng.random() < 0.85]
            rng.shuffle(batch)
            for request in batch:
                self._draft(rng, request)
            logits = model([prefix for request in batch for prefix in request.row_prefixes()])
            self.in_flight.append(self.sampler.sample_async(batch, logits.to(self.sampler.device)))
            while self.in_flight and not overlap:
                self.update()

    @precondition(lambda self: self.in_flight)
    @rule()
    def update(self):
        self.sampler.update_requests(self.in_flight.popleft())

    @precondition(lambda self: self.running() or self.waiting())
    @rule(seed=SEEDS)
    def cancel(self, seed):
        request = random.Random(seed).choice(self.running() + self.waiting())
        self.sampler.cancel(request)
        self.cancelled[request] = summary(request)

    @precondition(running)
    @rule(seed=SEEDS)
    def preempt(self, seed):
        self.sampler.preempt(random.Random(seed).choice(self.running()))
        self._forget_flights()

    @precondition(steerable)
    @rule(seed=SEEDS, entry=st.sampled_from([-1, -1, 8, 12, 16, 20, 24]))
    def stop(self, seed, entry):
        rng = random.Random(seed)
        request = rng.choice(self.steerable())
        sample = request.internals.all_samples()[rng.choice(request.live_samples)]
        count = len(sample)
        self._maybe_interrupted(partial(self.sampler.stop, request, sample.index), entry)
        if sample.finish_reason is FinishReason.STOP_WORDS and len(sample) == count:
            self._note(request, count, sample.index)

    @precondition(steerable)
    @rule(seed=SEEDS, entry=st.one_of(st.just(-1), st.integers(0, 400)))
    def update_params(self, seed, entry):
        rng = random.Random(seed)
        request = rng.choice(self.steerable())
        if self.in_flight and self.expected[request].error:  # a row that fails in flight leaves no token to count
            self.drain(False)
        if request.finished:
            return
        count, params = launched(request), other_params(rng, request.params, VOCAB, ids=LIKELY)
        try:
            self._maybe_interrupted(partial(self.sampler.update_params, request, params), entry)
        except ValueError as error:
            assert "leaves no room" in str(error)  # noqa: PT017
        if request.params is params:
            self._note(request, count, params)

    @precondition(waiting)
    @rule(seed=SEEDS)
    def resume(self, seed):
        self._admit(random.Random(seed).choice(self.waiting()))

    @rule(forgets=st.booleans())
    def drain(self, forgets):
        """An engine that raised has lost its states. One that kept them may still pass them."""
        if forgets:
            self.in_flight.clear()
        self.sampler.drain()

    @precondition(running)
    @rule(seed=SEEDS, entry=st.integers(0, 400))
    def interrupt(self, seed, entry):
        rng = random.Random(seed)
        actions = [partial(self.step, seed, 2, rng.random() < 0.5), partial(self.preempt, seed)]
        action = rng.choice(actions + [partial(self.resume, seed)] * bool(self.waiting()))
        if interrupted(action, entry if action is actions[0] else entry % 40):
            self.drain(True)
            for request in self.expected:
                request.draft_ids, request.draft_parents = [], None
            self._forget_flights()

    @invariant()
    def no_slot_is_lost_or_shared(self):
        held = [slot for request in self.expected for slot in request.slots]
        assert len(set(held)) == len(held) == SLOTS - self.sampler.num_free_slots

    @invariant()
    def samples_are_prefixes_of_what_they_give_alone(self):
        for request, twin in self.expected.items():
            if not request.params.use_beam_search and not request.params.picks_best:
                for found, whole in zip(request.outputs, twin.outputs, strict=True):
                    assert found.token_ids == whole.token_ids[: found.num_tokens], settings_of(request.params)
                    assert found.finish_reason in (None, FinishReason.CANCELLED, whole.finish_reason)

    def teardown(self):
        """Runs what is left to its end, and compares everything."""
        while self.in_flight:
            self.update()
        while self.running() or self.waiting():
            for request in self.waiting():
                self._admit(request)
            decode(self.sampler, self.running(), model)
        for request, twin in self.expected.items():
            expected = self.cancelled.get(request) or summary(twin)
            lines = differences(expected, summary(request))
            assert not lines, "\n".join([settings_of(request.params), *lines])

    def _maybe_interrupted(self, call, entry):
        if interrupted(call, entry):
            self.drain(True)

    def _note(self, request, count, change):
        self.stories[request][1].append((count, change))
        self.expected[request] = alone(request, *self.stories[request])

    def _forget_flights(self):
        """The tokens that a preempted request had in flight are drawn again, under its latest settings."""
        for request in self.waiting():
            changes = self.stories[request][1]
            if any(count > launched(request) for count, _ in changes):
                changes[:] = [(min(count, launched(request)), change) for count, change in changes]
                self.expected[request] = alone(request, *self.stories[request])

    def _admit(self, request):
        fits = request.params.num_slots <= self.sampler.num_free_slots
        try:
            self.sampler.add_request(request)
        except NoFreeSlots:
            assert not fits
        assert bool(request.slots) == fits

    def _draft(self, rng, request):
        """Mostly right drafts, as a chain or as a tree."""
        if request.params.use_beam_search or request.params.num_slots > 1 or rng.random() < 0.4:
            return
        done = len(request.row_prefixes()[0]) - len(request.prompt_ids)
        ahead = (self.expected[request].outputs[0].token_ids[done:] + LIKELY)[: rng.randint(1, 3)]
        drafts = [token if rng.random() < 0.8 else rng.choice([-1, *LIKELY]) for token in ahead]
        request.draft_ids = torch.tensor(drafts, device=self.sampler.device) if rng.random() < 0.3 else drafts
        if rng.random() < 0.3:
            request.draft_parents = [rng.randint(-1, at - 1) for at in range(len(drafts))]


def test_each_request_gives_what_it_gives_alone(device):
    run_state_machine_as_test(
        lambda: Engine(device),
        settings=settings(
            max_examples=30,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # the rules take seeds, which do not shrink
            suppress_health_check=list(HealthCheck),
        ),
    )
