"""What each feature does to a row, in a file with the feature's name.

A bias, penalty or ban has `apply(row, context)`, which changes the fp32 row in place. A filter has
`keep(candidates, context)`, which returns those that it keeps. What forces a token has `force(context)`, which
returns it or None.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from trt_sampler.features import FEATURES, Stage

_MODULES = {
    feature: import_module(f"{__name__}.{feature.name}")
    for feature in FEATURES
    if feature.stage in (Stage.BIAS, Stage.PENALTY, Stage.BAN, Stage.FORCE, Stage.FILTER)
}


def switched_on(flags: int, *stages: Stage) -> Iterator[Any]:
    """The modules of these stages' features, in the order in which they act."""
    return (module for feature, module in _MODULES.items() if feature.flag & flags and feature.stage in stages)
