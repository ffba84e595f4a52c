"""Beam search: its settings, the width schedule and room for the finished hypotheses' scores."""

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.layout import EarlyStopping, Flag
from trt_sampler.params import MAX_BEAM_SCHEDULE, SamplingParams
from trt_sampler.state.record import Record

_STOPPING = {False: EarlyStopping.HEURISTIC, True: EarlyStopping.WHEN_FULL, "never": EarlyStopping.NEVER}


def capacity(args: Args) -> int:
    return MAX_BEAM_SCHEDULE + args.max_beam_width


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    if not params.use_beam_search:
        return
    name = "the beam width (best_of, n or beam_width_array)"
    checks.within_limit(name, params.num_slots, "max_beam_width", args.max_beam_width)
    header = record.header
    header.flags |= Flag.BEAM
    header.num_beams = params.num_slots
    header.length_penalty = params.length_penalty
    header.diversity_rate = params.beam_search_diversity_rate
    header.early_stopping = _STOPPING[params.early_stopping]
    header.agreed = header.prompt_length
    widths = params.beam_width_array or (params.num_slots,)
    header.num_widths = len(widths)
    header.widths_at = record.append(widths)
    header.hypotheses_at = record.append(np.zeros(params.num_slots, np.int32))
