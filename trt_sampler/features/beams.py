"""Beam search: its settings, the schedule of widths, and room for the finished hypotheses' scores."""

import math
from functools import partial
from typing import Any

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import FLOAT, INT, LIST, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record
from trt_sampler.layout import EarlyStopping

MAX_SCHEDULE = 64
_MAX_LENGTH_FACTOR = 2**120  # a score is divided by it, in fp32
_STOPPING = {False: EarlyStopping.HEURISTIC, True: EarlyStopping.WHEN_FULL, "never": EarlyStopping.NEVER}


def _schedule(name: str, value: Any) -> tuple[int, ...]:
    widths = checks.some_integers(name, value, low=1)
    if len(widths) > MAX_SCHEDULE:
        raise ValueError(f"{name} must have at most {MAX_SCHEDULE} entries, got {len(widths)}")
    return widths


class Beams(Feature):
    stage = Stage.RESULTS
    settings = (
        Setting("use_beam_search", checks.boolean, "switch", "run a beam search with --best-of beams, or else --n"),
        Setting(
            "length_penalty",
            partial(checks.real, low=-100, high=100),
            "float",
            "rank beams by logprob / length ** X (default: 0)",
        ),
        Setting(
            "early_stopping",
            partial(checks.choice, options=tuple(_STOPPING)),
            tuple(_STOPPING),
            "end a beam search when no better beam is likely (false, the default), once it has enough (true), "
            "or when none is possible (never)",
        ),
        Setting(
            "beam_search_diversity_rate",
            partial(checks.real, low=-1e30, high=1e30),
            "float",
            "add X times a beam's rank when choosing its continuations",
        ),
        Setting("beam_width_array", _schedule, "json", "the number of beams at each step, as in [2, 4, 8]"),
    )
    parameters = (
        ("widths", LIST),
        ("hypotheses", LIST),  # their scores, best first; kept up in the first slot only
        ("num_widths", INT),
        ("first_slot", INT),
        ("num_beams", INT),
        ("length_penalty", FLOAT),
        ("diversity_rate", FLOAT),
        ("early_stopping", INT),
        # Steps write the rest.
        ("cumulative", FLOAT),  # the beam's logprob; -inf if it is dead
        ("num_hypotheses", INT),
        ("agreed", INT),  # all beams hold the same tokens before this position
    )

    def check(self, params: Params) -> None:
        for setting in () if params.use_beam_search else self.settings:
            if value := getattr(params, setting.name):
                raise ValueError(f"{setting.name}={value!r} needs use_beam_search=True")

    def room(self, args: Args) -> int:
        return MAX_SCHEDULE + args.max_beam_width

    def encode(self, params: Params, record: Record) -> bool:
        if not params.use_beam_search:
            return False
        name = "the beam width (best_of, n or beam_width_array)"
        checks.within_limit(name, params.num_slots, "max_beam_width", record.args.max_beam_width)
        header = record.header
        longest = header.max_length - header.prompt_length
        if longest > 1 and abs(params.length_penalty) > math.log(_MAX_LENGTH_FACTOR, longest) * (1 + 1e-9):
            raise ValueError(
                f"length_penalty={params.length_penalty} overflows a score at {longest} tokens: lower it, or max_tokens"
            )
        header.num_beams = params.num_slots
        header.length_penalty = params.length_penalty
        header.diversity_rate = params.beam_search_diversity_rate
        header.early_stopping = _STOPPING[params.early_stopping]
        header.agreed = header.prompt_length
        widths = params.beam_width_array or (params.num_slots,)
        header.widths, header.num_widths = record.append(widths), len(widths)
        header.hypotheses = record.append(np.zeros(params.num_slots, np.int32))
        return True
