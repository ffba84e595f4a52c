"""A flag for each of a request's settings, made from the features' own descriptions. It imports no torch."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features import FEATURES, SETTINGS, Stage
from trt_sampler.integrations import watermark_key

DEFAULT_MAX_TOKENS = 256


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{checks.shown(text)} is not JSON") from None


def _choice(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


Flags = dict[str, tuple[Mapping[str, Any], str]]  # each key is a flag, and a key of a JSON line

_KINDS: dict[str, Mapping[str, Any]] = {
    "float": {"type": float, "metavar": "X"},
    "int": {"type": int, "metavar": "N"},
    "json": {"type": _json, "metavar": "JSON"},
    "switch": {"action": "store_true", "default": None},
}
_TEXTS = {"action": "append", "metavar": "TEXT"}


def _kind(flag: str | tuple[Any, ...]) -> Mapping[str, Any]:
    if isinstance(flag, str):
        return _KINDS[flag]
    if all(isinstance(choice, str) for choice in flag):
        return {"choices": flag}
    return {"type": _choice, "metavar": "{" + ",".join(str(choice).lower() for choice in flag) + "}"}


def _flags_of(*stages: Stage) -> Flags:
    settings = (
        setting for stage in stages for feature in FEATURES if feature.stage is stage for setting in feature.settings
    )
    return {setting.name: (_kind(setting.flag), setting.help) for setting in settings if setting.flag}


_DRAW: Flags = {
    **_flags_of(Stage.TEMPERATURE, Stage.FILTER, Stage.BIAS, Stage.PENALTY),
    "dry_breaker": (_TEXTS, "make DRY end a repeat at TEXT; may be repeated"),
    **_flags_of(Stage.BAN),
    "bad": (_TEXTS, "never write TEXT, however it is tokenised; may be repeated"),
    "json_schema": ({"metavar": "FILE"}, "write JSON that follows this JSON Schema; needs xgrammar"),
    **_flags_of(Stage.FORCE),
    "thinking_token_budget": (_KINDS["int"], f"{SETTINGS['thinking_token_budget'].help}, with the model's own tags"),
    "stop": (_TEXTS, "end before TEXT; may be repeated"),
    **_flags_of(Stage.STOP),
}
_WATERMARK: Flags = {
    **_flags_of(Stage.DRAW),
    "watermark_key": ({"metavar": "KEY"}, f"{SETTINGS['watermark_key'].help}; other users can see a flag in `ps`"),
}
_RESULTS: Flags = {
    **_flags_of(Stage.RESULTS),
    "max_tokens": (_KINDS["int"], f"{SETTINGS['max_tokens'].help} (default: {DEFAULT_MAX_TOKENS})"),
    "beams": (_KINDS["int"], "beam search of width N: short for --use-beam-search --best-of N"),
}
NAMES = (*_DRAW, *_WATERMARK, *_RESULTS)
ALIASES = {"thinking_budget": "thinking_token_budget"}


def add_arguments(parser: argparse.ArgumentParser, *, results: bool) -> None:
    """`results` adds the flags that do not bear on a single draw."""
    _add_group(parser, "sampling", _DRAW)
    _add_group(parser, "watermark", _WATERMARK).add_argument(
        "--watermark", action="store_true", help=f"mark the text with the key in ${watermark_key.VARIABLE}"
    )
    _add_group(parser, "results and beams", _RESULTS if results else {})


def _add_group(parser: argparse.ArgumentParser, title: str, flags: Flags) -> Any:
    """Returns the group of flags, whose type argparse keeps private."""
    group = parser.add_argument_group(title)
    for name, (kind, text) in flags.items():
        names = [name, *(alias for alias, full in ALIASES.items() if full == name)]
        group.add_argument(*(f"--{each.replace('_', '-')}" for each in names), help=text, **kind)
    return group
