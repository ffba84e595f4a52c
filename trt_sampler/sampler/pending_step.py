"""A step in flight: what its caller holds of it, and how its results reach the requests."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor

from trt_sampler.backends import HostBuffer
from trt_sampler.layout import FinishReason, RowError, ScoreColumn, StatusRow
from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.sampler.batch import Batch
from trt_sampler.sampler.request_index import RequestIndex
from trt_sampler.step import StepOutputs
from trt_sampler.step.outputs import OutputLayout

Results = dict[str, np.ndarray]
Appends = Iterator[None]  # lazy calls of list methods
Ended = dict[Request, FinishReason | None]  # with the reason to give whatever of the request still runs

# numpy takes three times as long over an enum.
_COUNT, _FINISH, _ERROR = int(StatusRow.COUNT), int(StatusRow.FINISH), int(StatusRow.ERROR)
_FEW_IN = 8  # up to one entry in so many is quicker to send to a throwaway list than to filter out
_run_all = deque[None](maxlen=0).extend


@dataclass(slots=True, eq=False)
class PendingStep:
    """dropped:  the slots that have been given up or stopped since the launch. Their entries reach nobody.
    before:   after tensor-level steps, each entry's length and finish reason at the launch, on the host.
    failures: the host's own message for an entry, such as a processor's. If that entry fails, its whole request ends.
    drained:  whether `drain` has delivered it.
    """

    batch: Batch
    _layout: OutputLayout[StepOutputs]
    _host_buffer: HostBuffer
    failures: dict[int, str]
    before: Tensor | None
    dropped: set[int] = field(default_factory=set)
    drained: bool = False
    _appended: list[bool] = field(default_factory=list)
    _outcome: tuple[list[Request], Ended] | None = None

    def results(self) -> Results:
        """Waits for this step alone."""
        results = self._layout.split(self._host_buffer.collect())
        if self.dropped:
            results["status"][:, self.batch.entries_in(self.dropped)] = 0
        return results

    def tokens_of(self, slot: int) -> list[int]:
        if not self.advances(slot):
            return []
        entry, results = self.batch.entry_of_slot[slot], self.results()
        tokens = results["accepted_tokens"][entry] if "accepted_tokens" in results else results["new_tokens"][entry:]
        return tokens[: results["status"][_COUNT, entry]].tolist()

    def advances(self, slot: int) -> bool:
        return slot in self.batch.entry_of_slot and slot not in self.dropped

    def beam_steps_of(self, slots: tuple[int, ...]) -> list[BeamStep]:
        if not self.advances(slots[0]):
            return []
        first = self.batch.entry_of_slot[slots[0]]
        return [_beam_step(self.results(), slice(first, first + len(slots)))]

    def deliver(self, index: RequestIndex) -> tuple[list[Request], Ended]:
        """Appends the results. Returns the requests that go on with fewer samples, and those that must now end.

        It may be repeated after an interrupt.
        """
        if self._outcome is not None:
            return self._outcome
        batch, results = self.batch, self.results()
        status, has_drafts = results["status"], "accepted_tokens" in results
        if not self._appended:
            appends = self._append_several(results) if has_drafts else self._append_one(results)
            if batch.beams:
                appends.append(self._append_beam_steps(results))
            # No bytecode runs inside this call, so no interrupt can come between the appends and their mark.
            _run_all(chain(*appends, map(self._appended.append, (True,))))
        if has_drafts:
            self._note_accepted(results, index)
        ended = self._ended_beams(status) if batch.beams else {}
        (finished,) = status[_FINISH].nonzero()
        shrunk = self._finish_samples(finished.tolist(), status, index, ended) if len(finished) else []
        self._outcome = shrunk, ended
        return self._outcome

    def _append_one(self, results: Results) -> list[Appends]:
        """The hot path: no Python-level loop over the entries."""
        batch, counts = self.batch, results["status"][_COUNT]
        appends = [_append_each(batch.token_lists, results["new_tokens"].tolist(), counts)]
        if batch.wants_scores:
            appends.append(_append_each(batch.score_lists, _score_bytes(results), counts * batch.scored))
        if batch.wants_kept:
            appends.append(_append_each(batch.kept_lists, _kept_bytes(results), counts * batch.keeps))
        return appends

    def _append_several(self, results: Results) -> list[Appends]:
        batch, counts = self.batch, results["status"][_COUNT].tolist()
        new = [tokens[:count] for tokens, count in zip(results["accepted_tokens"].tolist(), counts, strict=True)]
        appends: list[Appends] = [map(list.extend, batch.token_lists, new)]

        def by_node(lists: list[list[bytes]], rows: list[bytes], wanted: np.ndarray) -> Appends:
            nodes, entries = results["accepted_nodes"].tolist(), wanted.nonzero()[0].tolist()
            new = [[rows[at * len(nodes[at]) + node] for node in nodes[at][: counts[at]]] for at in entries]
            return map(list.extend, [lists[at] for at in entries], new)

        if batch.wants_scores:
            appends.append(by_node(batch.score_lists, _score_bytes(results), batch.scored))
        if batch.wants_kept:
            appends.append(by_node(batch.kept_lists, _kept_bytes(results), batch.keeps))
        return appends

    def _append_beam_steps(self, results: Results) -> Appends:
        logs, steps = [], []
        for request, entries in self.batch.beams:
            assert request.internals.beams is not None
            if results["status"][_COUNT, entries.start] and not self._fatal(_failed(results["status"], entries)):
                logs.append(request.internals.beams.steps)
                steps.append(_beam_step(results, entries))
        return map(list.append, logs, steps)

    def _note_accepted(self, results: Results, index: RequestIndex) -> None:
        batch, counts = self.batch, results["status"][_COUNT].tolist()
        for slot, tokens, nodes, count in zip(
            batch.host_slots, batch.token_lists, results["accepted_nodes"].tolist(), counts, strict=True
        ):
            if slot not in self.dropped:
                index.requests[slot].internals.accepted = [node - 1 for node in nodes[1:count]], len(tokens)

    def _ended_beams(self, status: np.ndarray) -> Ended:
        ended = Ended()
        for request, entries in self.batch.beams:
            finish, failed = status[_FINISH, entries.start], _failed(status, entries)
            if finish == FinishReason.ERROR or self._fatal(failed):
                ended[request] = FinishReason.ERROR
                request.error = self._message((self._fatal(failed) or failed)[0], status)
                continue
            if finish:
                ended[request] = None
            for entry in failed:
                if status[_ERROR, entry] != RowError.NOTHING_LEFT:  # a dead end is part of an ordinary search
                    request.error = request.error or self._message(entry, status)
        return ended

    def _finish_samples(
        self, entries: list[int], status: np.ndarray, index: RequestIndex, ended: Ended
    ) -> list[Request]:
        touched = {}
        for entry in entries:
            request = index.requests[slot := self.batch.host_slots[entry]]
            if request.internals.beams is not None:
                continue
            touched[request] = request.internals
            reason = index.samples[slot].finish_reason = FinishReason(status[_FINISH, entry])
            if reason is FinishReason.ERROR:
                request.error = request.error or self._message(entry, status)
                if entry in self.failures:
                    ended[request] = reason
        for request, state in touched.items():
            state.drop_finished()
            if not state.live:
                ended.setdefault(request, None)
        return [request for request in touched if request not in ended]

    def _fatal(self, failed: list[int]) -> list[int]:
        return [entry for entry in failed if entry in self.failures]

    def _message(self, entry: int, status: np.ndarray) -> str:
        return self.failures.get(entry) or RowError(status[_ERROR, entry]).message


class SampleState:
    """What `sample_async` returns. Its tensors are on the device, and later steps do not overwrite them.

    new_tokens: int32, the input token of each sequence's or beam's next row, in the order of the requests.
                After drafts, the last token emitted. Always a valid id.
    parents:    int32, like `new_tokens`: for a beam, which of its request's rows it continues (-1 if dead).
    outputs:    everything else, with one entry for each of `slots`.

    `internals` is for the sampler, and is no part of the API.
    """

    def __init__(self, step: PendingStep, outputs: StepOutputs) -> None:
        self.internals, self.outputs = step, outputs
        self.new_tokens = self._by_next_row(outputs.new_tokens)

    @property
    def slots(self) -> list[int]:
        return self.internals.batch.host_slots.tolist()

    @property
    def parents(self) -> Tensor:
        return self._by_next_row(self.outputs.parents)

    def _by_next_row(self, values: Tensor) -> Tensor:
        entries = self.internals.batch.token_entries
        return values if entries is None else values.index_select(0, entries)


def _failed(status: np.ndarray, entries: slice) -> list[int]:
    return [entry for entry, error in enumerate(status[_ERROR, entries].tolist(), entries.start) if error]


def _append_each(lists: list[list[Any]], items: list[Any], wanted: np.ndarray) -> Appends:
    num_skipped = len(wanted) - np.count_nonzero(wanted)
    if num_skipped > len(wanted) // _FEW_IN:
        mask = wanted.tolist()
        return map(list.append, compress(lists, mask), compress(items, mask))
    if num_skipped:
        lists = lists.copy()
        for entry in (wanted == 0).nonzero()[0].tolist():
            lists[entry] = []
    return map(list.append, lists, items)


def _score_bytes(results: Results) -> list[bytes]:
    scores = results["scores"]
    return scores.view(f"V{4 * scores.shape[1]}")[:, 0].tolist()


def _kept_bytes(results: Results) -> list[bytes]:
    """Each node's kept ids. For a node that asked for none they are arbitrary."""
    counts = results["scores"][:, ScoreColumn.KEPT_COUNT]
    if "kept_ids" not in results:
        return [b""] * len(counts)
    sizes = 4 * counts.clip(0, results["kept_ids"].shape[1])
    ids = results["kept_ids"][:, : sizes.max(initial=4) // 4]
    starts = np.arange(len(ids)) * 4 * ids.shape[1]
    return list(map(ids.tobytes().__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist())))


def _beam_step(results: Results, entries: slice) -> BeamStep:
    """Copies, because the host buffer is reused."""
    status, scores = results["status"], results.get("scores")
    if scores is not None:
        scores = scores[:: len(scores) // len(results["new_tokens"])][entries].copy()
    tokens, parents = results["new_tokens"][entries].copy(), status[StatusRow.PARENT, entries].copy()
    return BeamStep(tokens, parents, results["beams"][entries].copy(), scores, bool(status[_FINISH, entries.start]))
