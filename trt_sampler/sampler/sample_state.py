"""A step in flight, and how its results reach the requests."""

from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from trt_sampler.backends import Mailbox
from trt_sampler.layout import FinishReason, RowError, ScoreColumn, StatusRow
from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.sampler.batch import Plan
from trt_sampler.step import StepOutputs
from trt_sampler.step.output_buffer import OutputBuffer

Endings = dict[Request, FinishReason | None]  # with the reason to give whatever of the request still runs


class SampleState:
    """What `sample_async` returns. Its tensors are on the device, and later steps do not overwrite them.

    new_tokens: int32, the input token of each sequence's or beam's next row, in the order of the requests.
                After drafts, the last token emitted. Always a valid id.
    parents:    int32, like `new_tokens`: for a beam, which of its request's rows it continues (-1 if dead).
    outputs:    everything else, with one entry for each of `slots`.
    """

    def __init__(
        self,
        plan: Plan,
        outputs: StepOutputs,
        buffer: OutputBuffer,
        mailbox: Mailbox,
        failures: dict[int, str],
    ) -> None:
        self.outputs = outputs
        self._plan, self._buffer, self._mailbox, self._failures = plan, buffer, mailbox, failures
        self.new_tokens = self._by_next_row(outputs.new_tokens)

    @property
    def slots(self) -> list[int]:
        return self._plan.host_slots.copy()

    @property
    def parents(self) -> Tensor:
        return self._by_next_row(self.outputs.parents)

    def _by_next_row(self, values: Tensor) -> Tensor:
        entries = self._plan.token_entries
        return values if entries is None else values.index_select(0, entries)

    def _results(self) -> dict[str, np.ndarray]:
        return self._buffer.split(self._mailbox.collect())

    @cached_property
    def _entries(self) -> dict[int, int]:
        return {id(tokens): entry for entry, tokens in enumerate(self._plan.token_lists)}

    def _peek_tokens(self, tokens: list[int]) -> list[int]:
        entry = self._entries.get(id(tokens))
        return [] if entry is None else _emitted(self._results(), entry)

    def _peek_beam_steps(self, request: Request) -> list[BeamStep]:
        return [
            _beam_step(self._results(), first, len(slots))
            for _, slots, first in self._plan.beams
            if slots is request.slots
        ]

    def _deliver(self, holders: dict[int, Request]) -> tuple[bool, Endings]:
        """Appends the results. Returns whether any sequence finished, and the requests that must now end."""
        results = self._results()
        status = results["status"]
        if "accepted_tokens" in results:
            self._append_several(results)
        else:
            self._append_one(results)
        ended = self._deliver_beams(results) if self._plan.beams else {}
        finished = status[StatusRow.FINISH].nonzero()[0].tolist()
        for entry in finished:
            request = holders.get(self._plan.host_slots[entry])
            if request is not None:
                self._finish_sample(request, entry, status, ended)
        return bool(finished), ended

    def _finish_sample(self, request: Request, entry: int, status: np.ndarray, ended: Endings) -> None:
        sample = next((s for s in request._live if s._tokens is self._plan.token_lists[entry]), None)
        if sample is None:  # a beam, or the slot has changed hands since the launch
            return
        sample.finish_reason = FinishReason(status[StatusRow.FINISH, entry])
        request._live.remove(sample)
        if sample.finish_reason is FinishReason.ERROR:
            request.error = request.error or self._message(entry, status)
            if entry in self._failures:
                ended[request] = FinishReason.ERROR
        if not request._live:
            ended.setdefault(request, None)

    def _append_one(self, results: dict[str, np.ndarray]) -> None:
        """The hot path: no Python-level loop over the entries."""
        plan, counts = self._plan, results["status"][StatusRow.COUNT]
        _append_each(plan.token_lists, results["new_tokens"].tolist(), counts)
        if plan.wants_scores:
            scores = results["scores"]
            _append_each(plan.row_lists, scores.view(f"V{scores.strides[0]}")[:, 0].tolist(), counts * plan.scored)
        if plan.wants_kept:
            _append_each(plan.kept_lists, _kept_bytes(results), counts * plan.keeps)

    def _append_several(self, results: dict[str, np.ndarray]) -> None:
        plan, nodes = self._plan, results["accepted_nodes"].tolist()
        counts, accepted = results["status"][StatusRow.COUNT].tolist(), results["accepted_tokens"].tolist()
        for tokens, new, count in zip(plan.token_lists, accepted, counts, strict=True):
            tokens += new[:count]
        for request, entry in zip(plan.requests, plan.first_entries, strict=True):
            if request._live and request._live[0]._tokens is plan.token_lists[entry]:
                drafts = [node - 1 for node in nodes[entry][1 : counts[entry]]]
                request._accepted = drafts, len(plan.token_lists[entry])
        if plan.wants_scores:
            places = [
                (entry, entry * len(nodes[entry]) + node)
                for entry in plan.scored.nonzero()[0].tolist()
                for node in nodes[entry][: counts[entry]]
            ]
            for entry, place in places:
                plan.row_lists[entry].append(results["scores"][place].tobytes())
            if plan.wants_kept:
                kept = _kept_bytes(results)
                for entry, place in places:
                    if plan.keeps[entry]:
                        plan.kept_lists[entry].append(kept[place])

    def _deliver_beams(self, results: dict[str, np.ndarray]) -> Endings:
        status, ended = results["status"], Endings()
        for request, slots, first in self._plan.beams:
            if request.slots is not slots or request._beams is None:
                continue
            finish = status[StatusRow.FINISH, first]
            failed = (first + status[StatusRow.ERROR, first : first + len(slots)].nonzero()[0]).tolist()
            raised = [entry for entry in failed if entry in self._failures]
            if raised or finish == FinishReason.ERROR:
                request.error = self._message((raised or failed)[0], status)
                ended[request] = FinishReason.ERROR
            elif status[StatusRow.COUNT, first]:
                request._beams.add(_beam_step(results, first, len(slots)), last=bool(finish))
                if finish:
                    ended[request] = None
        return ended

    def _message(self, entry: int, status: np.ndarray) -> str:
        return self._failures.get(entry) or RowError(status[StatusRow.ERROR, entry]).message


def _append_each(lists: Iterable[list[Any]], items: Iterable[Any], wanted: np.ndarray) -> None:
    if np.count_nonzero(wanted) < len(wanted):
        mask = wanted.tolist()
        lists, items = compress(lists, mask), compress(items, mask)
    deque(map(list.append, lists, items), maxlen=0)


def _kept_bytes(results: dict[str, np.ndarray]) -> list[bytes]:
    """Each node's kept ids. For a node that asked for none they are arbitrary."""
    counts = results["scores"][:, ScoreColumn.KEPT_COUNT]
    if "kept_ids" not in results:
        return [b""] * len(counts)
    sizes = 4 * counts.clip(0, results["kept_ids"].shape[1])
    ids = results["kept_ids"][:, : max(sizes.max() // 4, 1)]
    starts = np.arange(len(ids)) * 4 * ids.shape[1]
    return list(map(ids.tobytes().__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist())))


def _emitted(results: dict[str, np.ndarray], entry: int) -> list[int]:
    tokens = results["accepted_tokens"][entry] if "accepted_tokens" in results else results["new_tokens"][entry:]
    return tokens[: results["status"][StatusRow.COUNT, entry]].tolist()


def _beam_step(results: dict[str, np.ndarray], first: int, width: int) -> BeamStep:
    """Copies, because the mailbox is reused."""
    entries = slice(first, first + width)
    scores = results.get("scores")
    if scores is not None:
        scores = scores[:: len(scores) // len(results["new_tokens"])][entries].copy()
    return BeamStep(
        results["new_tokens"][entries].copy(),
        results["status"][StatusRow.PARENT, entries].copy(),
        results["beams"][entries].copy(),
        scores,
    )
