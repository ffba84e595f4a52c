"""One request's settings, from flags or from a line of JSON."""

import argparse
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_sampler.common import checks
from trt_sampler.params import LOGPROBS_MODES, SamplingParams, logit_bias_from_json

DEFAULT_MAX_TOKENS = 256


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON") from None


def _early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


_FLOAT, _INT = {"type": float, "metavar": "X"}, {"type": int, "metavar": "N"}
_JSON = {"type": _json, "metavar": "JSON"}
_SWITCH = {"action": "store_true", "default": None}
_TEXTS = {"action": "append", "metavar": "TEXT"}

# Each key is a flag, and a key of a JSON line.
_DRAW: dict[str, tuple[Mapping[str, Any], str]] = {
    "temperature": (_FLOAT, "divide the logits by X; with no temperature and no filter, decoding is greedy"),
    "top_k": (_INT, "keep the best N tokens"),
    "top_p": (_FLOAT, "keep the fewest best tokens whose probability reaches X"),
    "min_p": (_FLOAT, "keep tokens at least X times as likely as the best"),
    "seed": (_INT, "make the draws repeatable"),
    "top_p_decay": (_FLOAT, "multiply top-p by X after each token"),
    "top_p_min": (_FLOAT, "the floor of that decay"),
    "top_p_reset_ids": (_JSON, "ids that restart that decay, as in [13]"),
    "repetition_penalty": (_FLOAT, "scale down the logits of tokens in the prompt or output"),
    "presence_penalty": (_FLOAT, "subtract X from the logits of tokens in the output"),
    "frequency_penalty": (_FLOAT, "subtract X for each time that a token is in the output"),
    "prompt_ignore_length": (_INT, "make all three penalties cover all but the first N prompt tokens"),
    "logit_bias": (_JSON, 'add to logits, as in {"13": -5}'),
    "allowed_token_ids": (_JSON, "allow only these ids, as in [10, 11]"),
    "bad_token_ids": (_JSON, "ban ids or id sequences, as in [5, [6, 7]]"),
    "bad": (_TEXTS, "never write TEXT, however it is tokenised; may be repeated"),
    "no_repeat_ngram_size": (_INT, "never repeat N tokens in a row"),
    "json_schema": ({"metavar": "FILE"}, "write JSON that follows this JSON Schema; needs xgrammar"),
    "stop": (_TEXTS, "end before TEXT; may be repeated"),
    "stop_token_ids": (_JSON, "end after one of these ids or id sequences"),
    "min_tokens": (_INT, "do not end before N tokens"),
    "end_id": (_JSON, "the id or ids that end the text (default: the model's)"),
    "ignore_eos": (_SWITCH, "treat the end ids as ordinary tokens"),
}
_RESULTS: dict[str, tuple[Mapping[str, Any], str]] = {
    "max_tokens": (_INT, f"end after N tokens (default: {DEFAULT_MAX_TOKENS})"),
    "logprobs": (_INT, "report each token's logprob, and the best N"),
    "logprobs_mode": ({"choices": LOGPROBS_MODES}, "of which distribution (default: raw)"),
    "logprob_token_ids": (_JSON, "report the logprobs of these ids"),
    "prompt_logprobs": (_INT, "report each prompt token's logprob, and the best N"),
    "return_entropy": (_SWITCH, "report each draw's entropy"),
    "n": (_INT, "return N samples, or the best N beams"),
    "best_of": (_INT, "draw N samples, and return the likeliest"),
    "beams": (_INT, "beam search of width N: short for --use-beam-search --best-of N"),
    "use_beam_search": (_SWITCH, "search instead of drawing; the width is --best-of, else --n"),
    "length_penalty": (_FLOAT, "rank beams by logprob / length ** X (default: 0)"),
    "early_stopping": ({"type": _early_stopping, "metavar": "{true,false,never}"}, "when beam search ends"),
    "beam_search_diversity_rate": (_FLOAT, "add X times a beam's rank when choosing its continuations"),
    "beam_width_array": (_JSON, "the width at each step, as in [2, 4, 8]"),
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
