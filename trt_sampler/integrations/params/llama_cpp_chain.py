"""Which of llama.cpp's chains of samplers keep the same tokens as some settings of ours, whose order is fixed.

Top-k and min-p each keep a run of the best tokens, and that run is the same before and after another such cut. So
those two and top-p may come in any order for which `top_p_base` has a value. Top-k and top-n-sigma do not depend on
the temperature. Any other two samplers that are both on must come in our order.
"""

from itertools import pairwise
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD
from trt_sampler.integrations.params.source import Source, unless
from trt_sampler.params import SamplingParams

# In llama.cpp's default order: each sampler's letter, its place in our order, and its fields here.
_SAMPLERS = {
    "penalties": ("e", 0, ("repetition_penalty", "presence_penalty", "frequency_penalty", "penalty_last_n")),
    "dry": ("d", 1, ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n")),
    "top_n_sigma": ("s", 2, ("top_n_sigma",)),
    "top_k": ("k", 3, ("top_k",)),
    "typ_p": ("y", 4, ("typical_p",)),
    "top_p": ("p", 3, ("top_p",)),
    "min_p": ("m", 3, ("min_p",)),
    "xtc": ("x", 5, ("xtc_probability", "xtc_threshold")),
    "temperature": ("t", 2, ("temperature",)),
}
_LETTERS = {letter: name for name, (letter, _, _) in _SAMPLERS.items()} | {"a": "adaptive_p", "i": "infill"}
_SPELLINGS = {name.replace("_", separator): name for name in _LETTERS.values() for separator in ("_", "-", "")} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
}
_BY_PROBABILITY = ("typ_p", "top_p", "min_p", "xtc")
_DROP_THE_BEST = ("typ_p", "xtc")


def arranged(fields: dict[str, Any], source: Source) -> dict[str, Any]:
    """The fields of the samplers that act, and those that give their order. Raises ValueError if none give it."""
    params = SamplingParams(**fields)
    chain = [name for name in _listed(source) if _is_on(name, params)]
    if len(set(chain)) < len(chain):
        raise ValueError(f"trt_sampler does not support samplers that act twice, got {checks.shown(chain)}")
    if {"top_n_sigma", "typ_p"} <= set(chain):  # the first leaves logits of -inf, which make the second's entropy NaN
        raise ValueError("trt_sampler does not support top_n_sigma with typical_p, which llama.cpp cannot combine")
    if any(name in chain for name in _BY_PROBABILITY):
        source.refuse({"min_keep": unless(0, 1)})
    result = {"temperature": 1.0} | {
        field: fields[field] for name in chain for field in _SAMPLERS[name][2] if field in fields
    }
    if "penalties" in chain:
        result["prompt_ignore_length"] = 0
    if "temperature" in chain and _comes_last(chain, result["temperature"]):
        result["temperature_last"] = True
    for first, second in pairwise(name for name in chain if name != "temperature"):
        both_subtract = (first, second) == ("dry", "penalties") and params.repetition_penalty in (None, 1)
        if _SAMPLERS[first][1] > _SAMPLERS[second][1] and not both_subtract:
            raise _out_of_order(first, second)
    if "top_p" in chain:
        result["top_p_base"] = _top_p_base(chain)
    return result


def _listed(source: Source) -> list[str]:
    """As in llama.cpp, an unknown name is left out. `tfs_z` is one, and so is `typical_p`, whose sampler is `typ_p`."""
    given = source.get("samplers", list(_SAMPLERS))
    if isinstance(given, str):
        names = [_LETTERS.get(letter) for letter in given]
    else:
        names = [_SPELLINGS.get(checks.instance("a sampler", x, str).lower()) for x in checks.items("samplers", given)]
    if "adaptive_p" in names:  # without a target it is a plain draw
        source.refuse({"adaptive_target": lambda value: checks.real("adaptive_target", value) >= 0})
    if "infill" in names:
        raise ValueError("trt_sampler does not support 'infill' in samplers")
    return [name for name in names if name in _SAMPLERS]


def _is_on(sampler: str, params: SamplingParams) -> bool:
    if sampler == "penalties":
        acts = params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty
        return bool(acts) and params.penalty_last_n != 0
    if sampler == "dry":
        return bool(params.dry_multiplier) and params.dry_penalty_last_n != 0
    if sampler == "xtc":
        return bool(params.xtc_probability) and params.xtc_threshold <= 0.5
    off = 1 if sampler in ("typ_p", "top_p", "temperature") else 0
    return getattr(params, _SAMPLERS[sampler][2][0]) not in (None, off)


def _comes_last(chain: list[str], temperature: float) -> bool:
    """Whether the filters that depend on the temperature go without it."""
    at = chain.index("temperature")
    before, after = ([name for name in part if name in _BY_PROBABILITY] for part in (chain[:at], chain[at:]))
    for name in {"penalties", "dry"}.intersection(chain[at:]):
        raise _out_of_order("temperature", name)
    if temperature < GREEDY_TEMPERATURE_THRESHOLD:  # llama.cpp takes the best of what is left, and we of the row
        for name in set(_DROP_THE_BEST).intersection(before):
            raise ValueError(f"trt_sampler does not support temperature={temperature:g} with {_field(name)}")
        return False
    if before and after:
        raise ValueError(
            f"trt_sampler does not support the temperature between {_field(before[-1])} and {_field(after[0])}"
        )
    return bool(before)


def _top_p_base(chain: list[str]) -> str:
    at = chain.index("top_p")
    if "top_k" not in chain[at:]:
        return "top_k" if "min_p" in chain[at:] else "filtered"
    if {"min_p", "top_n_sigma"}.intersection(chain[:at]):
        raise _out_of_order("top_p", "top_k")
    return "row"


def _field(sampler: str) -> str:
    return sampler if sampler == "penalties" else _SAMPLERS[sampler][2][0]


def _out_of_order(first: str, second: str) -> ValueError:
    return ValueError(
        f"trt_sampler does not support {_field(first)} before {_field(second)}, as in this chain of llama.cpp's: "
        "switch one of them off, or swap them in `samplers`"
    )
