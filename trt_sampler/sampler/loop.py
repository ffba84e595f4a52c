"""The step loop: which requests a sampler holds, and the steps that are in flight for them.

Every change that takes several statements first stores, as `core.repair`, a call that finishes or undoes it. That call
may be repeated from any point. So after an interrupt the sampler refuses work until `drain` has made it.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.record import Record
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.request.sequence import Sequence as Sample
from trt_sampler.sampler import catch_up, changes
from trt_sampler.sampler.batch import Batch
from trt_sampler.sampler.core import Core, Run
from trt_sampler.sampler.pending_step import PendingStep, SampleState
from trt_sampler.sampler.request_index import RequestIndex
from trt_sampler.step import StepInputs
from trt_sampler.step.table import Rewrite


class StepLoop:
    def __init__(self, args: Args, core: Core, host_buffer_size: int) -> None:
        self._args, self._core, self._table, self.vocab_size = args, core, core.table, args.vocab_size
        self._host_buffers = [core.backend.make_host_buffer(host_buffer_size) for _ in range(args.max_steps_in_flight)]
        self._index = RequestIndex(args.max_num_sequences)
        self._in_flight: deque[SampleState] = deque()
        self._batch: Batch | None = None
        self._num_launched = self._num_added = 0

    def add(self, request: Request) -> None:
        self._core.require_consistent()
        if request.finished or request.slots:
            raise ValueError(f"the request has already {'finished' if request.finished else 'been added'}")
        state = request.internals
        params, progress = state.params, state.progress()
        record = self._table.encode(params, state.prompt, progress, bool(state.processors))
        if params.max_tokens == 0 or not (state.live or state.beams):
            return self._change(partial(self._end, request, FinishReason.LENGTH))
        slots = self._table.next_slots(params.num_slots)
        seed = self._core.derive_seed(self._num_added) if request.seed is None else checks.seed("seed", request.seed)
        self._table.write(slots, record, params, seed, progress)
        self._change(partial(self._open, request, slots, record, seed, self._num_added + (not state.was_added)))

    def cancel(self, request: Request) -> None:
        self._require_own(request)
        if not request.finished:
            self._change(partial(self._end, request, FinishReason.CANCELLED))

    def stop(self, request: Request, index: int) -> None:
        self._require_own(request)
        state = request.internals
        index = checks.integer("index", index, 0, state.params.num_slots - 1)
        if request.finished:
            return
        if state.beams is not None:
            raise ValueError("stop ends one sample, and a request with use_beam_search=True has none: use cancel")
        if (sample := state.all_samples()[index]).finish_reason is None:
            self._change(partial(self._stop, request, sample))

    def update_params(self, request: Request, params: SamplingParams) -> None:
        self._require_own(request)
        state = request.internals
        if request.finished:
            return
        changes.check_fixed(state.params, params)
        changes.check_room(state, params.max_tokens, self._most_tokens if request.slots else len)
        record = self._table.encode(params, state.prompt, state.progress(), bool(state.processors))
        rewrite = None
        if request.slots:
            assert request.seed is not None
            rewrite = self._table.prepare_rewrite(request.slots, record, params, request.seed)
        self._change(partial(self._set_params, request, params, rewrite))

    def preempt(self, request: Request) -> None:
        self._require_own(request)
        if not request.slots:
            return
        if self._core.device_is_ahead:
            num_pending = {slot: len(self._tokens_in_flight(slot)) for slot in request.slots}
            self._change(partial(self._catch_up_and_close, request, num_pending))
        else:
            self._change(partial(self._close, request))

    def batch_for(self, requests: Sequence[Request]) -> Batch:
        """Also checks that another step may be launched."""
        self._core.require_consistent()
        if len(self._in_flight) == len(self._host_buffers):
            raise RuntimeError(
                f"max_steps_in_flight={len(self._in_flight)} steps are in flight: "
                "call update_requests, or drain() if their states are lost"
            )
        requests = requests if type(requests) is list else checks.items("requests", requests)
        if self._batch is not None and not self._batch.vacated and self._batch.requests == requests:
            return self._batch
        batch = Batch(requests.copy(), self._index, self._batch, self._args.max_kept_ids, self._core.device)
        self._batch = batch if batch.is_plain else None
        return batch

    def launch(self, batch: Batch, inputs: StepInputs, failures: dict[int, str], run: Run) -> SampleState:
        core, layout = self._core, batch.layout if inputs.draft_ids is None else batch.layout_for(inputs.num_nodes)
        buffer, out = layout.allocate(core.device)
        host_buffer = self._host_buffers[self._num_launched % len(self._host_buffers)]
        before = None
        if core.device_is_ahead:
            before = torch.stack(self._table.read(batch.slots, "length", "finish")).to("cpu", non_blocking=True)

        core.repair = partial(self._take_back, batch)
        run(inputs, out)
        host_buffer.post(buffer)
        if not batch.is_plain:
            for request in batch.special:
                self._note_launch(request)
        state = SampleState(PendingStep(batch, layout, host_buffer, failures, before), out)
        self._num_launched += 1
        self._in_flight.append(state)
        core.repair = None
        return state

    def update(self, state: SampleState) -> None:
        core = self._core
        core.require_consistent()
        if not self._in_flight or state is not self._in_flight[0]:
            if isinstance(state, SampleState) and state.internals.drained:
                return
            raise ValueError(
                "state is not this sampler's oldest step in flight: pass each state once, in order, "
                "or call drain() if one is lost"
            )
        core.repair = partial(self._deliver_for_drain, state)
        self._deliver(state)
        core.repair = None

    def drain(self) -> None:
        if self._core.repair is not None:
            self._change(self._core.repair)
        self._change(self._deliver_all)

    def note_drafts(self, request: Request) -> None:
        self._batch = None
        self._index.special.add(request)

    def pending_tokens(self, sample: Sample) -> list[int]:
        """Those that the device has, and the sample has not."""
        self._core.require_consistent()
        if self._core.device_is_ahead:
            return self._table.fetch(sample.slot)[0][len(sample) :]
        return self._tokens_in_flight(sample.slot)

    def pending_beam_steps(self, slots: tuple[int, ...]) -> list[BeamStep]:
        self._core.require_consistent()
        return [step for state in self._in_flight for step in state.internals.beam_steps_of(slots)]

    def _require_own(self, request: Request) -> None:
        self._core.require_consistent()
        if request.slots and request.internals.loop is not self:
            raise ValueError("the request belongs to another sampler")

    def _change(self, change: Callable[[], None]) -> None:
        self._core.repair = change
        change()
        self._core.repair = None

    def _open(self, request: Request, slots: tuple[int, ...], record: Record, seed: int, num_added: int) -> None:
        self._table.take(slots, record)
        self._num_added, request.seed, request.slots = num_added, seed, slots
        request.internals.loop, request.internals.was_added = self, True
        self._index.enter(request, slots)

    def _close(self, request: Request) -> None:
        if (slots := self._index.slots.get(request)) is None:
            return
        if self._batch is not None and not self._batch.outlives(slots):
            self._batch = None
        request.internals.discard_pending()
        request.internals.loop, request.slots = None, ()
        self._table.release(slots)
        for state in self._in_flight:
            state.internals.dropped.update(slots)
        self._index.leave(request)

    def _note_launch(self, request: Request) -> None:
        state = request.internals
        state.drafts.clear()
        if state.beams is not None:
            state.beams.launched += 1
        if state.is_plain:
            self._index.special.discard(request)

    def _end(self, request: Request, reason: FinishReason | None) -> None:
        request.internals.end(reason)
        request.finished = True
        self._close(request)

    def _stop(self, request: Request, sample: Sample) -> None:
        state, self._batch = request.internals, None
        sample.finish_reason = FinishReason.STOP_WORDS
        at = bisect_left(state.live, sample.index, key=attrgetter("index"))
        if sample in state.live[at : at + 1]:
            del state.live[at]
        if not state.live:
            self._end(request, None)
        elif request.slots:
            self._index.refresh(request)
            self._table.finish(sample.slot, FinishReason.STOP_WORDS)
            for launched in self._in_flight:
                launched.internals.dropped.add(sample.slot)

    def _set_params(self, request: Request, params: SamplingParams, rewrite: Rewrite | None) -> None:
        if rewrite is not None:
            self._table.rewrite(rewrite)
        request.internals.set_params(params)

    def _most_tokens(self, sample: Sample) -> int:
        """Once every launched step is done. It waits for the device only if the host has not seen them all."""
        if self._core.device_is_ahead:
            return len(self._table.fetch(sample.slot)[0])
        launched = [state.outputs.accepted_tokens for state in self._in_flight if state.internals.advances(sample.slot)]
        return len(sample) + sum(1 if accepted is None else accepted.shape[1] for accepted in launched)

    def _tokens_in_flight(self, slot: int) -> list[int]:
        return [token for state in self._in_flight for token in state.internals.tokens_of(slot)]

    def _catch_up_and_close(self, request: Request, num_pending: dict[int, int]) -> None:
        if catch_up.before_preempting(request, self._table, num_pending):
            self._close(request)
        else:
            self._end(request, FinishReason.ERROR if request.internals.beams else None)

    def _deliver(self, state: SampleState) -> None:
        step = state.internals
        if step.before is not None:
            catch_up.before_delivery(step, self._index, self._table)
            step.before = None
        shrunk, ended = step.deliver(self._index)
        for request in shrunk:
            self._batch = None
            self._index.refresh(request)
        for request, reason in ended.items():
            self._end(request, reason)
        if self._in_flight and self._in_flight[0] is state:
            self._in_flight.popleft()

    def _deliver_for_drain(self, state: SampleState) -> None:
        state.internals.drained = True
        self._deliver(state)

    def _deliver_all(self) -> None:
        while self._in_flight:
            self._deliver_for_drain(self._in_flight[0])

    def _take_back(self, batch: Batch) -> None:
        """Undoes a step that may or may not have been launched, by writing its records again from the requests."""
        self._deliver_all()
        for request in filter(self._index.slots.__contains__, batch.requests):
            state, seed = request.internals, request.seed
            assert seed is not None
            state.discard_pending()
            progress = state.progress()
            record = self._table.encode(state.params, state.prompt, progress, bool(state.processors))
            self._table.write(request.slots, record, state.params, seed, progress)
