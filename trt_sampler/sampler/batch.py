"""Turns a list of requests into a step's entries.

A plain batch, which has no drafts, beams or logits processors, is reused until it changes. If a few requests have then
left a large one, and others have joined at its end, the next batch takes the rest over from it.
"""

from array import array
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch

from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.request_index import RequestIndex
from trt_sampler.step import StepOutputs
from trt_sampler.step.outputs import OutputLayout, step_layout

_CARRIED_FROM = 384  # a smaller batch is as quickly laid out afresh
_MOST_GONE_IN = 16  # and so is one that more than one entry in so many has left
_NO_SLOTS = array("q")


class Batch:
    """Which slot and logits row each entry has, and the lists that its results are appended to.

    token_lists:   by entry, with a throwaway for a beam, whose results go to `beams` instead.
    score_lists, kept_lists: likewise, for the entries that `scored` and `keeps` mark; only where any is marked.
    vacated:       the slots that requests have given up since, as long as the loop keeps this batch.
    layout:        of the outputs of a step without drafts.

    Only where `is_plain` is false:
    special:       the requests that make it so.
    beams:         each beam request, with its entries.
    first_entries, first_rows: of each request.
    host_rows:     each entry's first row, or -1 for a spare beam.
    token_entries: the entries that have a next row, where that is not all of them.
    """

    logits_rows: torch.Tensor | None = None
    token_entries: torch.Tensor | None = None
    wants_scores = wants_kept = False
    _widths = (0, 0, 0)

    def __init__(
        self, requests: list[Request], index: RequestIndex, last: "Batch | None", max_kept: int, device: torch.device
    ) -> None:
        self.vacated: list[int] = []
        self.requests, self._num_slots = requests, len(index.token_lists)
        slots, lists = (_NO_SLOTS, []) if last is None else last.leading(requests)
        self.host_slots, self._slot_array, self._one_entry_each = index.slots_of(requests, slots)
        self.slots, self.num_rows = upload(self._slot_array, device), len(self.host_slots)
        self.token_lists: list[list[int]] = lists
        lists += index.token_lists.take(self._slot_array[len(slots) :]).tolist()
        if index.scored:
            self._find_scores(index, max_kept)
        self.beams: list[tuple[Request, slice]] = []
        self.is_plain = not index.special or index.special.isdisjoint(requests)
        if not self.is_plain:
            self._lay_out(index, device)
        self.layout = self.layout_for(1)

    def layout_for(self, nodes: int) -> OutputLayout[StepOutputs]:
        return step_layout(len(self.host_slots), nodes, self.wants_scores, *self._widths, bool(self.beams))

    @cached_property
    def entry_of_slot(self) -> dict[int, int]:
        return dict(zip(self.host_slots, range(len(self.host_slots)), strict=True))

    def entries_in(self, slots: Iterable[int]) -> np.ndarray:
        """Of those of these slots that take part. It is far quicker than making `entry_of_slot`."""
        is_named = np.zeros(self._num_slots, bool)
        is_named.put(list(slots), True)
        return is_named.take(self._slot_array).nonzero()[0]

    def outlives(self, slots: tuple[int, ...]) -> bool:
        """Notes that these slots are given up. Returns whether the next batch may still gain from this one."""
        self.vacated += slots
        return self._can_carry()

    def leading(self, requests: list[Request]) -> tuple["array[int]", list[list[int]]]:
        """The slots and token lists of the requests that are still here, if `requests` begins with just those."""
        if not self._can_carry():
            return _NO_SLOTS, []
        staying, gone = self.requests.copy(), self.entries_in(self.vacated).tolist()[::-1]
        for entry in gone:
            del staying[entry]
        staying += requests[len(staying) :]
        if staying != requests:
            return _NO_SLOTS, []
        slots, lists = self.host_slots[:], self.token_lists.copy()
        for entry in gone:
            del slots[entry], lists[entry]
        return slots, lists

    def _can_carry(self) -> bool:
        size = len(self.requests)
        return size >= _CARRIED_FROM and self._one_entry_each and len(self.vacated) <= size // _MOST_GONE_IN

    def _find_scores(self, index: RequestIndex, max_kept: int) -> None:
        needs = index.score_needs.take(self._slot_array, 1)
        scores, num_top, num_named, kept = np.maximum.reduce(needs, 1, initial=0).tolist()
        self.wants_scores, self.wants_kept = bool(scores), bool(kept)
        self._widths = num_top, num_named, max_kept * kept
        if scores:
            self.scored, self.score_lists = needs[0], index.score_lists.take(self._slot_array).tolist()
        if kept:
            self.keeps, self.kept_lists = needs[-1], index.kept_lists.take(self._slot_array).tolist()

    def _lay_out(self, index: RequestIndex, device: torch.device) -> None:
        """The general case: drafts give an entry several rows, and spare beams have none."""
        self.special = [request for request in self.requests if request in index.special]
        self.num_rows = 0
        self.first_entries: list[int] = []
        self.first_rows: list[int] = []
        self.host_rows: list[int] = []
        token_entries: list[int] = []
        for request in self.requests:
            first, row, rows, state = len(self.host_rows), self.num_rows, request.num_rows, request.internals
            self.first_entries.append(first)
            self.first_rows.append(row)
            self.num_rows += rows
            if state.beams is None or request.finished:
                self.host_rows += range(row, row + len(state.live))
                token_entries += range(first, len(self.host_rows))
                continue
            width = len(request.slots)
            self.beams.append((request, slice(first, first + width)))
            self.token_lists[first : first + width] = [[]] * width
            if self.wants_scores:
                self.scored[first : first + width] = 0
            self.host_rows += [*range(row, row + rows), *[-1] * (width - rows)]
            token_entries += range(first, first + request.params.beam_width(state.beams.launched))
        self.logits_rows = upload(self.host_rows, device)
        if len(token_entries) < len(self.host_rows):
            self.token_entries = upload(token_entries, device)
