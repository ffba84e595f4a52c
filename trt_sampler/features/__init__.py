"""The features: each setting's one home in Python. docs/architecture.md says how to add one.

The checks of `SamplingParams`, a record's layout and size, routing, sharding, `explain` and the command all follow
from this list.
"""

import ctypes
from collections.abc import Callable
from importlib import import_module

from trt_sampler.features.feature import Feature, Stage, Use, Warper
from trt_sampler.features.header import field_types, make_header

__all__ = ["FEATURES", "Feature", "Flag", "Header", "Stage", "Use"]

# Those of one stage act on a row in this order. cpp/features/all.cuh lists those that have parameters.
_NAMES = (
    "processors",
    "embedding_bias",
    "logit_bias",
    "penalties",
    "dry",
    "bad_words",
    "ngram",
    "allowed_ids",
    "min_tokens",
    "forced",
    "repetition",
    "thinking",
    "temperature",
    "top_n_sigma",
    "min_p",
    "top_k",
    "top_p",
    "top_p_base",
    "top_p_decay",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "xtc_probability",
    "temperature_last",
    "watermark",
    "stops",
    "scores",
    "samples",
    "beams",
)


def _load() -> tuple[Feature, ...]:
    features: list[Feature] = []
    for name in _NAMES:
        kind = getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
        bit = sum(feature.flag != 0 for feature in features)
        features.append(kind(name, 0 if kind.parameters is None else 1 << bit))
    return tuple(features)


def flags_of(holds: Callable[[Feature], bool]) -> int:
    return sum(feature.flag for feature in FEATURES if holds(feature))


FEATURES = _load()
NAMED = {feature.name: feature for feature in FEATURES}
WARPERS = {feature.name: feature for feature in FEATURES if isinstance(feature, Warper)}
SETTINGS = {setting.name: setting for feature in FEATURES for setting in feature.settings}

Header = make_header(FEATURES)
HEADER_INTS = ctypes.sizeof(Header) // 4
FIELD_TYPES = field_types(Header)


class Flag:
    """The bits of `Header.flags` that other layers name, and the masks that they ask about."""

    PROCESSORS = NAMED["processors"].flag
    PENALTIES = NAMED["penalties"].flag
    TEMPERATURE = NAMED["temperature"].flag  # a row without it is greedy
    TOP_K = NAMED["top_k"].flag
    WATERMARK = NAMED["watermark"].flag
    SCORES = NAMED["scores"].flag
    BEAMS = NAMED["beams"].flag

    ADJUSTING = flags_of(lambda feature: Stage.BIAS <= feature.stage <= Stage.BAN)
    FILTERS = flags_of(lambda feature: feature.stage is Stage.FILTER)
    WARPING = flags_of(lambda feature: Stage.TEMPERATURE <= feature.stage <= Stage.DRAW)  # off in a greedy row
    ROUTABLE = flags_of(lambda feature: feature.routable)
    SUIT_SHARDS = flags_of(lambda feature: feature.suits_shards)


def candidates_needed(flags: int, top_k: int) -> int | None:
    """How many tokens each vocabulary shard must nominate for a row, or None if the row is needed whole.

    Without a filter they are two: the winner of the shard's race, and its best token.
    """
    filters = flags & Flag.FILTERS
    if flags & Flag.BEAMS or filters & ~Flag.SUIT_SHARDS:
        return None
    return top_k if filters & Flag.TOP_K else None if filters else 2
