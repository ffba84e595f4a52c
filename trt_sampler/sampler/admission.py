"""One stay of a request in a sampler: `add_request` opens it, and finishing, `cancel` or `preempt` closes it."""

from typing import Protocol

from trt_sampler.request import Request
from trt_sampler.request.beam_log import BeamStep
from trt_sampler.request.sequence import Sequence


class Loop(Protocol):
    """What an admission needs of the step loop. The `pending` calls wait for the steps in flight."""

    def note_irregular(self, request: Request) -> None: ...

    def pending_tokens(self, slot: int) -> list[int]: ...

    def pending_beam_steps(self, slots: tuple[int, ...]) -> list[BeamStep]: ...


class Admission:
    """It owns the slots.

    samples: by slot, and none for beams.
    """

    __slots__ = ("_loop", "request", "samples", "slots", "state", "vocab_size")

    def __init__(self, loop: Loop, request: Request, slots: tuple[int, ...], vocab_size: int) -> None:
        self._loop, self.request, self.slots, self.vocab_size = loop, request, slots, vocab_size
        self.state = request.internals
        self.samples = dict(zip(slots, self.state.all_samples(), strict=False))

    @property
    def is_regular(self) -> bool:
        """Whether each of its samples takes one row, and needs no other work on the host."""
        state = self.state
        return state.beams is None and not state.processors and state.drafts.ids is None

    def open(self) -> None:
        """Like `close`, it may be repeated after an interrupt."""
        state = self.state
        for slot, sample in self.samples.items():
            sample.slot = slot
        state.holder, state.was_added, self.request.slots = self, True, self.slots

    def close(self) -> None:
        self.state.discard_pending()
        self.state.holder, self.request.slots = None, ()

    def note_launch(self) -> None:
        """For one that is not regular."""
        self.state.drafts.clear()
        if self.state.beams is not None:
            self.state.beams.launched += 1

    def note_drafts(self) -> None:
        self._loop.note_irregular(self.request)

    def pending_tokens(self, sequence: Sequence) -> list[int]:
        return self._loop.pending_tokens(sequence.slot)

    def pending_beam_steps(self) -> list[BeamStep]:
        return self._loop.pending_beam_steps(self.slots)
