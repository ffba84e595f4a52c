"""Temperature, top-k, top-p with its decay, and min-p."""

import numpy as np

from trt_sampler.args import Args
from trt_sampler.layout import fp32, top_k_or_off
from trt_sampler.params import SamplingParams
from trt_sampler.state.record import Record


def capacity(args: Args) -> int:
    return 0


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    header = record.header
    header.top_p = 1.0
    if params.greedy or params.use_beam_search:
        return  # temperature 0
    header.temperature = 1.0 if params.temperature is None else params.temperature
    header.top_k = top_k_or_off(params.top_k, args.vocab_size)
    header.min_p = params.min_p or 0.0
    if params.top_p is not None:
        header.top_p = round_top_p(params.top_p)
    if params.top_p_decay not in (None, 1):
        header.top_p_decay = params.top_p_decay
        header.top_p_min = min(round_top_p(params.top_p_min or 0.0), header.top_p)


def round_top_p(top_p: float) -> float:
    """Rounds down to fp32, so that 0.3 keeps three of ten equal tokens; the nearest fp32 would keep four."""
    nearest = fp32(top_p)
    return nearest if nearest <= top_p else float(np.nextafter(np.float32(nearest), np.float32(0)))
