"""Turns a list of requests into a step's entries. A plan is reused until the batch changes."""

import numpy as np
import torch

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.request.outputs import SequenceOutput


class Plan:
    """Which slot and logits row each entry has, and the lists that its results are appended to.

    token_lists, row_lists, kept_lists: by entry; throwaways for beams, which have `beams` instead.
    beams:         (request, its slots at launch, first entry).
    first_entries, first_rows: of each request; only where `reusable` is false.
    token_entries: the entries that have a next row, where that is not all of them.
    """

    def __init__(self, requests: list[Request], owner: object, device: torch.device) -> None:
        self.requests = requests
        self.reusable = _check_requests(requests, owner)
        self.beams: list[tuple[Request, tuple[int, ...], int]] = []
        self.first_entries: list[int] = []
        self.first_rows: list[int] = []
        self.logits_rows: torch.Tensor | None = None
        self.token_entries: torch.Tensor | None = None
        if self.reusable:
            samples = [sample for request in requests for sample in request._live]
            self.host_slots = [sample._slot for sample in samples]
            self.num_rows = len(samples)
        else:
            samples = self._lay_out(device)
        self.token_lists = [sample._tokens for sample in samples]
        self.slots = upload(self.host_slots, device)

        needs = {request._score_needs for request in requests} - {None}
        self.wants_scores = bool(needs)
        self.num_top, self.num_named, self.wants_kept = (max((n[i] for n in needs if n), default=0) for i in range(3))
        if needs:
            self.row_lists = [sample._rows for sample in samples]
            self.scored = np.frombuffer(bytes([sample._scored for sample in samples]), bool)
        if self.wants_kept:
            self.kept_lists = [sample._kept for sample in samples]
            self.keeps = np.frombuffer(bytes([sample._params.return_kept_ids for sample in samples]), bool)

    def _lay_out(self, device: torch.device) -> list[SequenceOutput]:
        """The general case: drafts give an entry several rows, and spare beams have none."""
        samples: list[SequenceOutput] = []
        self.host_slots, self.num_rows = [], 0
        logits_rows: list[int] = []
        token_entries: list[int] = []
        for request in self.requests:
            first, row, rows = len(samples), self.num_rows, request.num_rows
            self.first_entries.append(first)
            self.first_rows.append(row)
            self.num_rows += rows
            if request._beams is None or request.finished:
                samples += request._live
                self.host_slots += [sample._slot for sample in request._live]
                logits_rows += range(row, row + len(request._live))
                token_entries += range(first, len(samples))
                continue
            width = len(request.slots)
            self.beams.append((request, request.slots, first))
            samples += [SequenceOutput(request.params, 0, [])] * width
            self.host_slots += request.slots
            logits_rows += [*range(row, row + rows), *[-1] * (width - rows)]
            token_entries += range(first, first + request.params.beam_width(request._beams.launched))
        self.logits_rows = upload(logits_rows, device)
        if len(token_entries) < len(samples):
            self.token_entries = upload(token_entries, device)
        return samples


def _check_requests(requests: list[Request], owner: object) -> bool:
    """Returns whether all of them are plain samples, whose rows and results need no work of their own."""
    try:
        others = [r for r in requests if r._owner is not owner or r._unusual or r._drafts is not None]
    except AttributeError:
        raise checks.wrong_type("requests", requests, "a list of Request") from None
    for request in others:
        if request._owner is not owner and not request.finished:
            raise ValueError(f"requests[{requests.index(request)}] has not been added to this sampler")
    if len(set(requests)) < len(requests):
        twice = next(at for at, request in enumerate(requests) if request in requests[:at])
        raise ValueError(f"requests[{twice}] is in the batch twice")
    return all(request.finished for request in others)
