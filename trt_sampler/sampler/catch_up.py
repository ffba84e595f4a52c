"""Brings a request up to date with tokens that a tensor-level step committed, and that the host has not seen.

Samples take them over, without scores. A beam search cannot be traced afterwards, so it ends with an error.
"""

from collections.abc import Mapping

from trt_sampler.layout import FinishReason, RowError, StatusRow
from trt_sampler.sampler.admission import Admission
from trt_sampler.sampler.pending_step import PendingStep
from trt_sampler.step import SlotTable

_BEAMS_LOST = "a tensor-level step has moved these beams on, and their paths are lost: keep a beam request to one layer"
_FAILED = "a tensor-level step has failed this sequence"


def before_preempting(
    admission: Admission, table: SlotTable, num_pending: list[int]
) -> tuple[bool, FinishReason | None]:
    """Returns whether the request can go on, and else the reason for what still runs. It waits for the device.

    num_pending: for each slot, how many of its tokens are in flight. Those will be drawn again.
    """
    state, request = admission.state, admission.request
    if state.beams is not None:
        if len(table.fetch(admission.slots[0])[0]) <= len(state.beams.steps) + num_pending[0]:
            return True, None
        request.error = _BEAMS_LOST
        return False, FinishReason.ERROR
    for sample in state.live:
        (tokens, finish), pending = table.fetch(sample.slot), num_pending[sample.index]
        if len(tokens) - pending > len(sample):
            if finish and finish != FinishReason.ERROR and not pending:  # a failed draw is simply made again
                sample.finish_reason = FinishReason(finish)
            sample.adopt(tokens[: len(tokens) - pending])
    state.live = [sample for sample in state.live if sample.finish_reason is None]
    return bool(state.live), None


def before_delivery(flight: PendingStep, holders: Mapping[int, Admission], table: SlotTable) -> None:
    """Fills in what came before this step. It waits for the device only where something did."""
    assert flight.before is not None
    status, batch = flight.results()["status"], flight.batch
    for entry, (slot, (length, finish)) in enumerate(zip(batch.host_slots, flight.before.T.tolist(), strict=True)):
        if slot in flight.dropped:
            continue
        state = holders[slot].state
        count = length - len(state.prompt)
        if state.beams is not None:
            if count > len(state.beams.steps) or finish:
                status[:, entry] = 0, FinishReason.ERROR, RowError.MISPLACED, 0
                flight.failures[entry] = _BEAMS_LOST
            continue
        sample = holders[slot].samples[slot]
        if count > len(sample):
            sample.adopt(table.fetch(slot)[0][:count])
        if finish and sample.finish_reason is None:
            status[StatusRow.FINISH, entry] = finish
            flight.failures.setdefault(entry, _FAILED)
