"""Repetition, frequency and presence penalties. They follow from the slot's tokens, or from an engine's counts."""

from functools import partial
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.feature import FLOAT, INT, LIST, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record

_ALL_THREE = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class Penalties(Feature):
    stage = Stage.PENALTY
    settings = (
        Setting(
            "repetition_penalty",
            partial(checks.real, low=1e-30),
            "float",
            "scale down the logits of tokens in the prompt or output",
        ),
        Setting("frequency_penalty", checks.real, "float", "subtract X for each time that a token is in the output"),
        Setting("presence_penalty", checks.real, "float", "subtract X from the logits of tokens in the output"),
        Setting(
            "prompt_ignore_length",
            checks.integer,
            "int",
            "make the three penalties count everything but the first N prompt tokens",
            qualifies=_ALL_THREE,
        ),
        Setting(
            "penalty_last_n",
            checks.integer,
            "int",
            "make the three penalties count only the last N tokens",
            qualifies=_ALL_THREE,
        ),
    )
    parameters = (
        ("output_counts", LIST),  # these two are an engine's, and take the place of the tokens
        ("prompt_bitmask", LIST),
        ("repetition_penalty", FLOAT),
        ("frequency_penalty", FLOAT),
        ("presence_penalty", FLOAT),
        ("repetition_from", INT),
        ("count_from", INT),
        ("penalty_window", INT),
        ("counted", INT),  # the kernel's own: 1 more than the length that its table of counts stands at, or 0
        # SGLang's order: frequency and presence as one sum, then the repetition penalty, and then the logit bias.
        ("penalties_first", INT),
    )
    from_tensors = in_engines = True

    def encode(self, params: Params, record: Record) -> bool:
        repeats = params.repetition_penalty not in (None, 1)
        if not (repeats or params.frequency_penalty or params.presence_penalty) or params.penalty_last_n == 0:
            return False
        header = record.header
        header.repetition_penalty = params.repetition_penalty or 1.0
        header.frequency_penalty = params.frequency_penalty or 0.0
        header.presence_penalty = params.presence_penalty or 0.0
        header.count_from, header.penalty_window = header.prompt_length, record.window(params.penalty_last_n)
        if params.prompt_ignore_length is not None:
            header.count_from = header.repetition_from = min(params.prompt_ignore_length, header.prompt_length)
        if not repeats:
            header.repetition_from = header.count_from  # spares the step a walk over the prompt
        return True

    def settle(self, header: Any, vocab_size: int) -> int:
        return (header.repetition_penalty, header.frequency_penalty, header.presence_penalty) != (1, 0, 0)
