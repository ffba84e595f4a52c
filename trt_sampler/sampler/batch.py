"""Turns a list of requests into a step's entries. A regular batch is reused until it changes."""

from collections.abc import Mapping
from functools import cached_property
from itertools import repeat

import numpy as np
import torch

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.request.sequence import Sequence
from trt_sampler.sampler.admission import Admission
from trt_sampler.step.output_buffer import OutputBuffer, output_buffer


class Batch:
    """Which slot and logits row each entry has, and the sequence that its results are appended to.

    admissions:    of the requests that have not finished.
    sequences:     by entry, with a throwaway for a beam, whose results go to `beams` instead.
    beams:         each beam request's admission and first entry.
    first_entries, first_rows: of each request; only where `is_regular` is false.
    host_rows:     likewise, each entry's first row, or -1 for a spare beam.
    token_entries: the entries that have a next row, where that is not all of them.
    layout:        of the outputs of a step without drafts.
    """

    def __init__(
        self, requests: list[Request], admitted: Mapping[Request, Admission], max_kept_ids: int, device: torch.device
    ) -> None:
        self.requests = requests
        self.admissions = admissions = _admissions_of(requests, admitted)
        kinds = {admission.kind for admission in admissions}
        self.is_regular = not [kind for kind in kinds if not kind.is_regular]
        self.beams: list[tuple[Admission, int]] = []
        self.first_entries: list[int] = []
        self.first_rows: list[int] = []
        self.logits_rows: torch.Tensor | None = None
        self.token_entries: torch.Tensor | None = None
        if self.is_regular:
            self.sequences = [sample for admission in admissions for sample in admission.state.live]
            self.host_slots = [sample.slot for sample in self.sequences]
            self.num_rows = len(self.sequences)
        else:
            self._lay_out(admitted, device)
        sequences = self.sequences
        self.token_lists = [sequence.tokens for sequence in sequences]
        self.slots = upload(self.host_slots, device)

        needs = [kind.score_needs for kind in kinds if kind.score_needs is not None]
        self.wants_scores = bool(needs)
        self.wants_kept, self._widths = False, (0, 0, 0)
        if needs:
            num_top, num_named, self.wants_kept = map(max, zip(*needs, strict=True))
            self._widths = num_top, num_named, max_kept_ids if self.wants_kept else 0
            self.score_lists = [sequence.score_rows for sequence in sequences]
            all_scored = len(needs) == len(kinds)
            scored = b"\1" * len(sequences) if all_scored else [sequence.is_scored for sequence in sequences]
            self.scored = np.frombuffer(bytes(scored), bool)
        if self.wants_kept:
            self.kept_lists = [sequence.kept_rows for sequence in sequences]
            self.keeps = np.frombuffer(bytes([sequence.params.return_kept_ids for sequence in sequences]), bool)
        self.layout = self.layout_for(1)

    def layout_for(self, nodes: int) -> OutputBuffer:
        return output_buffer(len(self.host_slots), nodes, self.wants_scores, *self._widths, bool(self.beams))

    @cached_property
    def entry_of_slot(self) -> dict[int, int]:
        return dict(zip(self.host_slots, range(len(self.host_slots)), strict=True))

    def _lay_out(self, admitted: Mapping[Request, Admission], device: torch.device) -> None:
        """The general case: drafts give an entry several rows, and spare beams have none."""
        self.sequences, self.host_slots, self.num_rows = [], [], 0
        self.host_rows: list[int] = []
        token_entries: list[int] = []
        for request in self.requests:
            first, row, rows, state = len(self.sequences), self.num_rows, request.num_rows, request.internals
            self.first_entries.append(first)
            self.first_rows.append(row)
            self.num_rows += rows
            if state.beams is None or request.finished:
                self.sequences += state.live
                self.host_slots += [sample.slot for sample in state.live]
                self.host_rows += range(row, row + len(state.live))
                token_entries += range(first, len(self.sequences))
                continue
            width = len(request.slots)
            self.beams.append((admitted[request], first))
            self.sequences += [Sequence(request.params, 0, [])] * width
            self.host_slots += request.slots
            self.host_rows += [*range(row, row + rows), *[-1] * (width - rows)]
            token_entries += range(first, first + request.params.beam_width(state.beams.launched))
        self.logits_rows = upload(self.host_rows, device)
        if len(token_entries) < len(self.sequences):
            self.token_entries = upload(token_entries, device)


def _admissions_of(requests: list[Request], admitted: Mapping[Request, Admission]) -> list[Admission]:
    try:
        admissions = list(map(admitted.__getitem__, requests))
    except (KeyError, TypeError):
        if not all(map(isinstance, requests, repeat(Request))):
            raise checks.wrong_type("requests", requests, "a list of Request") from None
        for at, request in enumerate(requests):
            if not request.finished and request not in admitted:
                raise ValueError(f"requests[{at}] has not been added to this sampler") from None
        admissions = list(filter(None, map(admitted.get, requests)))
    if len(set(requests)) < len(requests):
        firsts: dict[Request, int] = {}
        twice = next(at for at, request in enumerate(requests) if firsts.setdefault(request, at) != at)
        raise ValueError(f"requests[{twice}] is in the batch twice")
    return admissions
