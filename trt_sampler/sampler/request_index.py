"""The requests that a sampler holds, indexed so that a new batch is laid out with no Python-level loop over them."""

from array import array
from itertools import filterfalse, repeat
from operator import itemgetter

import numpy as np

from trt_sampler.common import checks
from trt_sampler.request import Request
from trt_sampler.request.sequence import Sequence


class RequestIndex:
    """Each call that changes it may be repeated after an interrupt.

    slots:   those of each request that the sampler holds.
    special: the requests with beams, processors or drafts.
    scored:  the requests that want scores.

    These are by slot, and a beam has no sample and no lists:
    requests, samples: whose slot it is.
    token_lists, score_lists, kept_lists: what a step appends to.
    score_needs: a row each for whether it wants scores, how many top and named logprobs, and whether kept ids.
    """

    def __init__(self, num_slots: int) -> None:
        self.slots: dict[Request, tuple[int, ...]] = {}
        self.requests: dict[int, Request] = {}
        self.samples: dict[int, Sequence] = {}
        self.special: set[Request] = set()
        self.scored: set[Request] = set()
        self.token_lists, self.score_lists, self.kept_lists = np.empty((3, num_slots), object)
        self.score_needs = np.zeros((4, num_slots), np.int32)
        self._stepping: dict[Request, bytes] = {}  # the int64 slots that take part in each one's next step

    def enter(self, request: Request, slots: tuple[int, ...]) -> None:
        state, params = request.internals, request.params
        self.slots[request] = slots
        self.requests.update(dict.fromkeys(slots, request))
        for slot, sample in zip(slots, state.all_samples(), strict=False):
            self.samples[slot], sample.slot = sample, slot
            self.token_lists[slot], self.score_lists[slot] = sample.tokens, sample.score_rows
            self.kept_lists[slot] = sample.kept_rows
        if params.wants_scores:
            self.scored.add(request)
            needs = 1, params.logprobs or 0, len(params.logprob_token_ids or ()), params.return_kept_ids
            for slot in slots:
                self.score_needs[:, slot] = needs
        if not state.is_plain:
            self.special.add(request)
        self.refresh(request)

    def refresh(self, request: Request) -> None:
        """For when one of its samples has finished."""
        state = request.internals
        slots = [sample.slot for sample in state.live] if state.beams is None else self.slots[request]
        self._stepping[request] = array("q", slots).tobytes()

    def leave(self, request: Request) -> None:
        for slot in self.slots[request]:
            self.requests.pop(slot, None)
            self.samples.pop(slot, None)
            self.token_lists[slot] = self.score_lists[slot] = self.kept_lists[slot] = None
            if request in self.scored:
                self.score_needs[:, slot] = 0
        self.scored.discard(request)
        self.special.discard(request)
        self._stepping.pop(request, None)
        del self.slots[request]

    def slots_of(self, requests: list[Request], known: "array[int]") -> tuple["array[int]", np.ndarray, bool]:
        """The entries' slots, a view of them, and whether each request has exactly one.

        known: the slots of the first requests, which have one each.
        Raises ValueError for a request that is foreign, or there twice.
        """
        stepping, rest, all_held = self._stepping, requests[len(known) :] if known else requests, True
        try:  # `itemgetter` takes half the time of `map`, but gives a tuple only for several
            parts = itemgetter(*rest)(stepping) if len(rest) > 1 else [stepping[request] for request in rest]
        except (KeyError, TypeError):
            self._check_absent(requests)
            parts, all_held = list(map(stepping.get, rest, repeat(b""))), False
        slots = known + array("q", b"".join(parts))
        index = np.frombuffer(slots, np.int64)
        if len(requests) > 1 and np.count_nonzero(np.bincount(index)) < len(slots):
            _refuse_repeats(requests)
        return slots, index, all_held and len(slots) == len(requests)

    def _check_absent(self, requests: list[Request]) -> None:
        """One that the sampler does not hold must have finished."""
        try:
            absent = list(filterfalse(self._stepping.__contains__, requests))
        except TypeError:
            absent = requests
        if not all(map(isinstance, absent, repeat(Request))):
            raise checks.wrong_type("requests", requests, "a list of Request") from None
        for request in absent:
            if not request.finished:
                name = f"requests[{requests.index(request)}]"
                raise ValueError(f"{name} has not been added to this sampler: call add_request first") from None
        if len(set(absent)) < len(absent):
            _refuse_repeats(requests)


def _refuse_repeats(requests: list[Request]) -> None:
    firsts: dict[Request, int] = {}
    twice = next(at for at, request in enumerate(requests) if firsts.setdefault(request, at) != at)
    raise ValueError(f"requests[{twice}] is in the batch twice") from None
