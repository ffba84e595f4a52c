"""Repetition, presence and frequency penalties. Steps count the slot's tokens, so no table can go stale."""

from trt_sampler.args import Args
from trt_sampler.layout import Flag
from trt_sampler.params import SamplingParams
from trt_sampler.state.record import Record


def capacity(args: Args) -> int:
    return 0


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    header = record.header
    header.repetition_penalty = params.repetition_penalty or 1.0
    header.presence_penalty = params.presence_penalty or 0.0
    header.frequency_penalty = params.frequency_penalty or 0.0
    repeats = header.repetition_penalty != 1
    if not (repeats or header.presence_penalty or header.frequency_penalty):
        return
    header.flags |= Flag.PENALTIES
    header.lookback = header.max_length
    header.count_from = header.prompt_length
    if params.prompt_ignore_length is not None:
        header.count_from = header.repetition_from = min(params.prompt_ignore_length, header.prompt_length)
    if not repeats:
        header.repetition_from = header.count_from  # spares the step a walk over the prompt
