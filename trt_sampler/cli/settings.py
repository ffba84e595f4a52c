"""One request's settings, from flags or from a line of JSON."""

import argparse
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features import FEATURES, SETTINGS, Stage
from trt_sampler.params import SamplingParams, logit_bias_from_json

DEFAULT_MAX_TOKENS = 256


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON") from None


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
    **_flags_of(Stage.TEMPERATURE, Stage.FILTER, Stage.BIAS, Stage.PENALTY, Stage.BAN),
    "bad": (_TEXTS, "never write TEXT, however it is tokenised; may be repeated"),
    "json_schema": ({"metavar": "FILE"}, "write JSON that follows this JSON Schema; needs xgrammar"),
    "stop": (_TEXTS, "end before TEXT; may be repeated"),
    **_flags_of(Stage.STOP),
}
_RESULTS: Flags = {
    **_flags_of(Stage.RESULTS),
    "max_tokens": (_KINDS["int"], f"{SETTINGS['max_tokens'].help} (default: {DEFAULT_MAX_TOKENS})"),
    "beams": (_KINDS["int"], "beam search of width N: short for --use-beam-search --best-of N"),
}
_NAMES = (*_DRAW, *_RESULTS)


@dataclass(frozen=True)
class Settings:
    params: SamplingParams
    stop: str | Sequence[str]
    bad: str | Sequence[str]
    json_schema: Any

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        """None stands for unset. Raises ValueError on an unknown name or a bad value."""
        for name in values:
            if name not in _NAMES:
                close = difflib.get_close_matches(name.lower(), (*_NAMES, "prompt", "messages"), n=1)
                raise ValueError(f"unknown setting {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
        fields = {name: value for name, value in values.items() if value is not None}
        stop, bad, schema = fields.pop("stop", ()), fields.pop("bad", ()), fields.pop("json_schema", None)
        if "beams" in fields:
            if "best_of" in fields:
                raise ValueError("beams and best_of both set the width: give one")
            fields |= {"use_beam_search": True, "best_of": checks.integer("beams", fields.pop("beams"), 1)}
        fields["logit_bias"] = logit_bias_from_json(fields.get("logit_bias"))
        least = checks.integer("min_tokens", fields.get("min_tokens", 0))
        fields.setdefault("max_tokens", max(DEFAULT_MAX_TOKENS, least))
        return cls(SamplingParams(**fields), stop, bad, schema)


def with_whole_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Makes 20 of 20.0, which pandas writes in a column that has gaps."""
    return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in values.items()}


def add_arguments(parser: argparse.ArgumentParser, *, results: bool) -> None:
    """`results` adds the flags that do not bear on a single draw."""
    for title, flags in (("sampling", _DRAW), ("results and beams", _RESULTS if results else {})):
        group = parser.add_argument_group(title)
        for name, (kind, text) in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **kind)


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags set, for `Settings.parse`. Reads the schema's file."""
    values = {name: value for name, value in vars(args).items() if name in _NAMES and value is not None}
    if args.json_schema is not None:
        try:
            values["json_schema"] = json.loads(Path(args.json_schema).read_bytes())
        except ValueError as error:
            raise ValueError(f"the schema in {args.json_schema} is not JSON: {error}") from error
        if values["json_schema"] is None:
            raise checks.wrong_type("json_schema", None, "a JSON object")
    return values
