"""Brings a request up to date with tokens that a tensor-level step committed, and that the host has not seen.

Samples take them over, without scores. A beam search cannot be traced afterwards, so it ends with an error.
"""

from trt_sampler.layout import FinishReason, RowError, StatusRow
from trt_sampler.request import Request
from trt_sampler.request.sequence import Sequence
from trt_sampler.sampler.pending_step import PendingStep
from trt_sampler.sampler.request_index import RequestIndex
from trt_sampler.step import SlotTable

_BEAMS_LOST = "a tensor-level step has moved these beams on, and their paths are lost: keep a beam request to one layer"
_UNRANKED = "best_of cannot rank these samples: a tensor-level step drew some of their tokens, and kept the logprobs"
_FAILED = "a tensor-level step has failed this sequence"


def before_preempting(request: Request, table: SlotTable, num_pending: dict[int, int]) -> bool:
    """Returns whether the request can go on. It waits for the device.

    num_pending: for each of its slots, how many tokens are in flight. Those will be drawn again.
    """
    state = request.internals
    if state.beams is not None:
        slot, pending = next(iter(num_pending.items()))
        if is_lost := len(table.fetch(slot)[0]) > len(state.beams.steps) + pending:
            request.error = _BEAMS_LOST
        return not is_lost
    for sample in state.live:
        (tokens, finish), pending = table.fetch(sample.slot), num_pending[sample.slot]
        if len(tokens) - pending > len(sample):
            if finish and finish != FinishReason.ERROR and not pending:  # a failed draw is simply made again
                sample.finish_reason = FinishReason(finish)
            _adopt(request, sample, tokens[: len(tokens) - pending])
    state.drop_finished()
    return bool(state.live)


def before_delivery(step: PendingStep, index: RequestIndex, table: SlotTable) -> None:
    """Fills in what came before this step. It waits for the device only where something did."""
    assert step.before is not None
    status = step.results()["status"]
    for entry, (slot, (length, finish)) in enumerate(zip(step.batch.host_slots, step.before.T.tolist(), strict=True)):
        if slot in step.dropped:
            continue
        state = index.requests[slot].internals
        count = length - len(state.prompt)
        if state.beams is not None:
            if count > len(state.beams.steps) or finish:
                status[:, entry] = 0, FinishReason.ERROR, RowError.MISPLACED, 0
                step.failures[entry] = _BEAMS_LOST
            continue
        sample = index.samples[slot]
        if count > len(sample):
            _adopt(index.requests[slot], sample, table.fetch(slot)[0][:count])
        if finish and sample.finish_reason is None:
            status[StatusRow.FINISH, entry] = finish
            step.failures.setdefault(entry, _FAILED)


def _adopt(request: Request, sample: Sequence, tokens: list[int]) -> None:
    if request.params.picks_best:
        request.error = request.error or _UNRANKED
    sample.adopt(tokens)
