"""One request's settings, from flags or from a line of JSON."""

import argparse
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trt_sampler.cli.setting_flags import ALIASES, DEFAULT_MAX_TOKENS, NAMES
from trt_sampler.common import checks
from trt_sampler.features import SETTINGS
from trt_sampler.integrations import watermark_key
from trt_sampler.params import SamplingParams, logit_bias_from_json
from trt_sampler.text import Vocabulary, thinking_tags
from trt_sampler.text.breakers import with_breakers
from trt_sampler.text.thinking import thinking_exits

_KEYS = (*NAMES, "return_kept_ids")


@dataclass(frozen=True)
class CliRequest:
    """`params` lacks what needs the tokenizer: the breaker strings, and in `thinking` a budget that has no tags."""

    params: SamplingParams
    stop: str | Sequence[str]
    bad: str | Sequence[str]
    json_schema: Any
    dry_breaker: str | Sequence[str]
    thinking: Mapping[str, Any]

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "CliRequest":
        """None stands for unset. Raises ValueError on an unknown name or a bad value."""
        for name in values:
            if name not in _KEYS:
                close = difflib.get_close_matches(name.lower(), (*_KEYS, *ALIASES, "prompt", "messages"), n=1)
                hint = f": did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"unknown setting {checks.shown(name)}{hint}")
        fields = {name: value for name, value in values.items() if value is not None}
        stop, bad, schema = fields.pop("stop", ()), fields.pop("bad", ()), fields.pop("json_schema", None)
        breakers, thinking = fields.pop("dry_breaker", ()), _pop_budget_without_tags(fields)
        if "watermark_key" in fields:
            fields["watermark_key"] = watermark_key.parse("watermark_key", fields["watermark_key"])
        if "beams" in fields:
            if "best_of" in fields:
                raise ValueError("beams and best_of both set the width: give one")
            fields |= {"use_beam_search": True, "best_of": checks.integer("beams", fields.pop("beams"), 1)}
        fields["logit_bias"] = logit_bias_from_json(fields.get("logit_bias"))
        least = checks.integer("min_tokens", fields.get("min_tokens", 0))
        fields.setdefault("max_tokens", max(DEFAULT_MAX_TOKENS, least))
        return cls(SamplingParams(**fields), stop, bad, schema, breakers, thinking)

    def params_for(self, vocabulary: Vocabulary) -> SamplingParams:
        """All settings as ids. Raises ValueError for a bad breaker, or a budget without tags to be found."""
        params = with_breakers(self.params, vocabulary, self.dry_breaker)
        if self.thinking:
            return replace(params, **thinking_tags(vocabulary) | dict(self.thinking))
        if params.thinking_token_budget is not None and params.thinking_exit_ids is None:
            return replace(params, **thinking_exits(vocabulary))
        return params


def _pop_budget_without_tags(fields: dict[str, Any]) -> dict[str, Any]:
    if "thinking_token_budget" not in fields or fields.keys() & {"thinking_start_ids", "thinking_end_ids"}:
        return {}
    names = [name for name in ("thinking_token_budget", "thinking_forced_ids", "thinking_exit_ids") if name in fields]
    return {name: SETTINGS[name].check(name, fields.pop(name)) for name in names}


def as_flags(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A line's settings as `from_flags` would give them."""
    for alias, name in ALIASES.items():
        if fields.get(alias) is not None and fields.get(name) is not None:
            raise ValueError(f"{alias} and {name} are one setting: give one")
    nulls_first = sorted(with_whole_numbers(fields).items(), key=lambda item: item[1] is not None)
    return {ALIASES.get(name, name): value for name, value in nulls_first}


def with_whole_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Makes 20 of 20.0, which pandas writes in a column that has gaps. From 2^53 on, it would be another number."""
    return {
        name: int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 2**53 else x for name, x in values.items()
    }


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags set, for `CliRequest.parse`. Reads the schema's file, and the key's variable."""
    values = {name: value for name, value in vars(args).items() if name in NAMES and value is not None}
    if args.watermark and args.watermark_key is None:
        values["watermark_key"] = watermark_key.from_environment()
    if args.json_schema is not None:
        try:
            values["json_schema"] = json.loads(Path(args.json_schema).read_bytes())
        except ValueError as error:
            raise ValueError(f"the schema in {args.json_schema} is not JSON: {error}") from error
        if values["json_schema"] is None:
            raise checks.wrong_type("json_schema", None, "a JSON object")
    return values
