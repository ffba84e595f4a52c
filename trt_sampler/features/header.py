"""The fixed start of a record, which cpp/abi/record.h mirrors. Each feature's parameters follow it."""

import ctypes
from collections.abc import Iterable
from typing import Any

from trt_sampler.features.feature import FLOAT, INT, LIST, Feature

STOP_INTS = 4  # a stop's last token, its reason, and the offset in ints and the count of its other tokens
STOPS_IN_HEADER = 4

# Lengths count the prompt. Steps write `finish`, `length` and `arrivals`.
_COMMON = (
    ("flags", ctypes.c_uint64),  # a bit for each feature that is switched on
    ("finish", INT),
    ("length", INT),
    ("seed", ctypes.c_uint64),
    ("tokens", LIST),
    ("sample", INT),  # its index among the request's samples or beams
    ("prompt_length", INT),
    ("max_length", INT),
    ("num_stops", INT),
    ("stops_at", INT),  # in ints
    ("first_stops", INT * (STOP_INTS * STOPS_IN_HEADER)),  # a copy, which saves most rows a read
    ("lookback", INT),  # how many of a beam's latest tokens its features read
    ("arrivals", INT),  # how many rows of this request the current launch has finished
    ("is_routed", INT),  # backend="flashinfer" draws its tokens
    ("epoch", ctypes.c_uint32),  # for `sample_logits`: the high half of the offset
    ("prefill_length", INT),  # for an engine: a shorter sequence gets no token
    ("must_repeat", INT),  # its drafts share the target's noise, so that its tokens are those of plain decoding
    ("draft_depth", INT),  # for an engine's draft: how many drafts come before it
    ("tokens_width", INT),  # for an engine: how many tokens its tensor has room for
    ("draft_temperature", FLOAT),  # for an engine: that of its drafts' logits, if it is above 0
)


def make_header(features: Iterable[Feature]) -> Any:
    """A ctypes struct, with every feature's parameters as fields of its own."""

    def struct(fields: Any, **more: Any) -> Any:
        return type("Header", (ctypes.Structure,), {**more, "_fields_": list(fields)})

    parts = [("common", struct(_COMMON))]
    parts += [(f"of_{feature.name}", struct(feature.parameters)) for feature in features if feature.parameters]
    return struct(parts, _anonymous_=[name for name, _ in parts])


def field_types(header: Any) -> dict[str, Any]:
    """The ctypes type of each field, in order."""
    return {name: kind for _, part in header._fields_ for name, kind in part._fields_}
