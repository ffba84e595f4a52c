"""Ends a sequence whose last tokens are copies of one block. Inside a thinking block it ends that block instead."""

import reprlib
from collections.abc import Mapping
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.feature import INT, Feature, ReadOnly, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record

_KEYS = ("max_pattern_size", "min_pattern_size", "min_count")


def _check(name: str, value: Any) -> ReadOnly:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict with max_pattern_size and min_count")
    if unknown := [key for key in value if key not in _KEYS]:
        raise ValueError(f"{name} takes {', '.join(_KEYS)}, got {reprlib.repr(unknown[0])}")
    if missing := [key for key in ("max_pattern_size", "min_count") if key not in value]:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    longest = checks.integer(f"{name}'s max_pattern_size", value["max_pattern_size"], low=1)
    return ReadOnly(
        max_pattern_size=longest,
        min_pattern_size=checks.integer(f"{name}'s min_pattern_size", value.get("min_pattern_size", 1), 1, longest),
        min_count=checks.integer(f"{name}'s min_count", value["min_count"], low=2),
    )


class Repetition(Feature):
    stage = Stage.STOP
    settings = (
        Setting(
            "repetition_detection",
            _check,
            "json",
            'end when the output loops, as in {"max_pattern_size": 20, "min_count": 4}',
            qualifies=("thinking_token_budget",),
            with_beams=(),
        ),
    )
    # A sequence shorter than `loops_from` is not tested.
    parameters = (("min_pattern", INT), ("max_pattern", INT), ("pattern_count", INT), ("loops_from", INT))

    def encode(self, params: Params, record: Record) -> bool:
        if params.repetition_detection is None:
            return False
        header = record.header
        header.max_pattern, header.min_pattern, header.pattern_count = map(params.repetition_detection.get, _KEYS)
        header.loops_from = min(header.prompt_length + (params.min_tokens or 0), header.max_length)
        return True
