"""One request's settings, from flags or from a line of JSON."""

import argparse
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_sampler.cli.setting_flags import DEFAULT_MAX_TOKENS, NAMES
from trt_sampler.common import checks
from trt_sampler.params import SamplingParams, logit_bias_from_json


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
            if name not in NAMES:
                close = difflib.get_close_matches(name.lower(), (*NAMES, "prompt", "messages"), n=1)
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


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags set, for `Settings.parse`. Reads the schema's file."""
    values = {name: value for name, value in vars(args).items() if name in NAMES and value is not None}
    if args.json_schema is not None:
        try:
            values["json_schema"] = json.loads(Path(args.json_schema).read_bytes())
        except ValueError as error:
            raise ValueError(f"the schema in {args.json_schema} is not JSON: {error}") from error
        if values["json_schema"] is None:
            raise checks.wrong_type("json_schema", None, "a JSON object")
    return values
