"""A step in flight, and how its results reach the requests."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor

from trt_sampler.backends import Mailbox
from trt_sampler.layout import FinishReason, RowError, ScoreColumn, StatusRow
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.sampler.admission import Admission
from trt_sampler.sampler.batch import Batch
from trt_sampler.step.output_buffer import OutputBuffer

Results = dict[str, np.ndarray]
Appends = Iterator[None]  # lazy calls of list methods
Ended = dict[Admission, FinishReason | None]  # with the reason to give whatever of the request still runs

_COUNT, _FINISH = int(StatusRow.COUNT), int(StatusRow.FINISH)  # numpy takes three times as long over an enum
_FEW_IN = 8  # up to one entry in so many is quicker to send to a throwaway list than to filter out
_run_all = deque[None](maxlen=0).extend


class PendingStep:
    """dropped:  the slots that have been given up or stopped since the launch. Their entries reach nobody.
    before:   after tensor-level steps, each entry's length and finish reason at the launch, on the host.
    failures: a message for each entry that the host knows a better one for, should it fail. It ends the request.
    drained:  whether `drain` has delivered it.
    """

    before: Tensor | None = None
    drained = False
    _outcome: tuple[list[Admission], Ended] | None = None

    def __init__(self, batch: Batch, buffer: OutputBuffer, mailbox: Mailbox, failures: dict[int, str]) -> None:
        self.batch, self._buffer, self._mailbox, self.failures = batch, buffer, mailbox, failures
        self.dropped: set[int] = set()
        self._appended: list[bool] = []

    def results(self) -> Results:
        """Waits for this step alone."""
        results = self._buffer.split(self._mailbox.collect())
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
        return [_beam_step(self.results(), self.batch.entry_of_slot[slots[0]], len(slots))]

    def deliver(self, holders: Mapping[int, Admission]) -> tuple[list[Admission], Ended]:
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
            self._note_accepted(results, holders)
        ended = self._ended_beams(status) if batch.beams else {}
        (finished,) = status[_FINISH].nonzero()
        shrunk = self._finish_samples(finished.tolist(), status, holders, ended) if len(finished) else []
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
        for admission, first in self.batch.beams:
            assert admission.state.beams is not None
            if results["status"][_COUNT, first] and not self._raised(results["status"], admission, first):
                logs.append(admission.state.beams.steps)
                steps.append(_beam_step(results, first, len(admission.slots)))
        return map(list.append, logs, steps)

    def _note_accepted(self, results: Results, holders: Mapping[int, Admission]) -> None:
        batch, counts = self.batch, results["status"][_COUNT].tolist()
        for slot, tokens, nodes, count in zip(
            batch.host_slots, batch.token_lists, results["accepted_nodes"].tolist(), counts, strict=True
        ):
            if count > 1:
                holders[slot].state.accepted = [node - 1 for node in nodes[1:count]], len(tokens)
            elif slot not in self.dropped:
                holders[slot].state.accepted = [], 0

    def _ended_beams(self, status: np.ndarray) -> Ended:
        ended = Ended()
        for admission, first in self.batch.beams:
            finish, raised = status[_FINISH, first], self._raised(status, admission, first)
            if raised or finish == FinishReason.ERROR:
                admission.request.error = self._message((raised or _failed(status, admission, first))[0], status)
                ended[admission] = FinishReason.ERROR
            elif finish:
                ended[admission] = None
        return ended

    def _finish_samples(
        self, entries: list[int], status: np.ndarray, holders: Mapping[int, Admission], ended: Ended
    ) -> list[Admission]:
        touched = {}
        for entry in entries:
            admission = holders[slot := self.batch.host_slots[entry]]
            if admission.state.beams is not None:
                continue
            touched[admission] = admission.state
            reason = admission.samples[slot].finish_reason = FinishReason(status[_FINISH, entry])
            if reason is FinishReason.ERROR:
                admission.request.error = admission.request.error or self._message(entry, status)
                if entry in self.failures:
                    ended[admission] = reason
        for admission, state in touched.items():
            state.live = [sample for sample in state.live if sample.finish_reason is None]
            if not state.live:
                ended.setdefault(admission, None)
        return [admission for admission in touched if admission not in ended]

    def _raised(self, status: np.ndarray, admission: Admission, first: int) -> list[int]:
        """The beams that failed because a processor raised."""
        return [entry for entry in _failed(status, admission, first) if entry in self.failures] if self.failures else []

    def _message(self, entry: int, status: np.ndarray) -> str:
        return self.failures.get(entry) or RowError(status[StatusRow.ERROR, entry]).message


def _failed(status: np.ndarray, admission: Admission, first: int) -> list[int]:
    return (first + status[StatusRow.ERROR, first : first + len(admission.slots)].nonzero()[0]).tolist()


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


def _beam_step(results: Results, first: int, width: int) -> BeamStep:
    """Copies, because the mailbox is reused."""
    entries, status = slice(first, first + width), results["status"]
    scores = results.get("scores")
    if scores is not None:
        scores = scores[:: len(scores) // len(results["new_tokens"])][entries].copy()
    tokens, parents = results["new_tokens"][entries].copy(), status[StatusRow.PARENT, entries].copy()
    return BeamStep(tokens, parents, results["beams"][entries].copy(), scores, bool(status[_FINISH, first]))
