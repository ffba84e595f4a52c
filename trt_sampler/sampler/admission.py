"""One stay of a request in a sampler: `add_request` opens it, and finishing, `cancel` or `preempt` closes it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.request.sequence import Sequence


class Loop(Protocol):
    """What an admission needs of the step loop. The `pending` calls wait for the steps in flight."""

    def forget_batch(self) -> None: ...

    def pending_tokens(self, slot: int) -> list[int]: ...

    def pending_beam_steps(self, slots: tuple[int, ...]) -> list[BeamStep]: ...


@dataclass(frozen=True, eq=False)
class Kind:
    """All that a changed batch reads of every request. Like requests share one, so a set of them is quickly made.

    is_regular:  whether each of its samples takes one row, and needs no other work on the host.
    score_needs: the widths of scores that it needs: top logprobs, named ids, and whether kept sets; or None.
    """

    is_regular: bool
    score_needs: tuple[int, int, bool] | None


@lru_cache(maxsize=1024)
def _kinds(score_needs: tuple[int, int, bool] | None) -> tuple[Kind, Kind]:
    return Kind(False, score_needs), Kind(True, score_needs)


class Admission:
    """It owns the slots."""

    __slots__ = ("_irregular", "_loop", "_regular", "kind", "request", "slots", "state", "vocab_size")

    def __init__(self, loop: Loop, request: Request, slots: tuple[int, ...], vocab_size: int) -> None:
        self._loop, self.request, self.slots, self.vocab_size = loop, request, slots, vocab_size
        self.state = request.internals
        params = self.state.params
        needs = (params.logprobs or 0, len(params.logprob_token_ids or ()), params.return_kept_ids)
        self._irregular, self._regular = _kinds(needs if params.wants_scores else None)
        self._settle()

    def open(self) -> None:
        """Like `close`, it may be repeated after an interrupt."""
        state = self.state
        for sample, slot in zip(state.all_samples(), self.slots, strict=False):
            sample.slot = slot
        state.holder, state.was_added, self.request.slots = self, True, self.slots

    def close(self) -> None:
        self.state.forget_flight()
        self.state.holder, self.request.slots = None, ()

    def note_launch(self) -> None:
        """For one that is not regular."""
        self.state.drafts.clear()
        if self.state.beams is not None:
            self.state.beams.launched += 1
        self._settle()

    def note_drafts(self) -> None:
        self.kind = self._irregular
        self._loop.forget_batch()

    def pending_tokens(self, sequence: Sequence) -> list[int]:
        return self._loop.pending_tokens(sequence.slot)

    def pending_beam_steps(self) -> list[BeamStep]:
        return self._loop.pending_beam_steps(self.slots)

    def _settle(self) -> None:
        state = self.state
        is_regular = state.beams is None and not state.processors and state.drafts.ids is None
        self.kind = self._regular if is_regular else self._irregular
