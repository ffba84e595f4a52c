"""Reads a JSON Lines file of prompts. A fault stays with its line."""

import codecs
import io
import json
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from trt_sampler.cli import openai_batch
from trt_sampler.cli.settings import Settings, with_whole_numbers
from trt_sampler.common import checks

# Bytes that do not decode become a lone surrogate, which no text holds, so that they spoil only their own line.
_DAMAGE, _MARK_DAMAGE = "\udfff", "trt_sampler.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (_DAMAGE, cast(UnicodeDecodeError, error).end))


@dataclass
class Line:
    """Has either `settings` or an `error`. `id` is the user's own, and is passed through.

    `raw` says that the prompt is text to continue, whatever the flags say.
    """

    number: int
    id: Any = None
    custom_id: Any = None
    prompt: Any = None
    raw: bool = False
    settings: Settings | None = None
    error: str | None = None

    @property
    def label(self) -> dict[str, Any]:
        """The keys that tie a record to this line."""
        keys = {"line": self.number, "id": self.id, "custom_id": self.custom_id}
        return {key: value for key, value in keys.items() if value is not None}


def read_lines(path: str, defaults: Mapping[str, Any]) -> list[Line]:
    """The lines that are not blank, with their settings laid over `defaults`. The path "-" is stdin."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    text = data.decode(json.detect_encoding(data), _MARK_DAMAGE)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        raise ValueError(f"{path} is a JSON array: write one object a line, as jq -c '.[]' does")
    # Not `splitlines`, which would end a line at a U+2028 in a prompt. Joined files have a BOM at each seam.
    rows = (row.strip().lstrip("\ufeff") for row in io.StringIO(text, newline=None))
    lines = [_read_line(number, row, defaults) for number, row in enumerate(rows, 1) if row]
    if not lines:
        raise ValueError(f"{path} holds no prompts")
    return lines


def _read_line(number: int, text: str, defaults: Mapping[str, Any]) -> Line:
    line = Line(number)
    try:
        if _DAMAGE in text:
            raise ValueError(f"column {text.index(_DAMAGE) + 1} is not UTF-8, or is cut short: save the file as UTF-8")
        _fill(line, json.loads(text, object_pairs_hook=_without_repeats), defaults)
    except json.JSONDecodeError as error:
        line.error = f"not JSON at column {error.colno}: {error.msg}. Each line must be one whole object"
    except (RecursionError, ValueError) as error:
        line.error = str(error)
    return line


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times")
    return dict(pairs)


def _fill(line: Line, fields: Any, defaults: Mapping[str, Any]) -> None:
    if not isinstance(fields, dict):
        raise checks.wrong_type("a line", fields, 'an object such as {"prompt": "Hello"}')
    line.id = fields.pop("id", None)
    if openai_batch.is_request(fields):
        line.custom_id, line.raw = fields.get("custom_id"), True
        line.id = line.custom_id if line.id is None else line.id
        fields = openai_batch.translate(fields, defaults)
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    settings = Settings.parse({**defaults, **with_whole_numbers(fields)})
    if (prompt is None) == (messages is None):
        raise ValueError('give either "prompt" or "messages"')
    if prompt is not None and not isinstance(prompt, str):
        raise checks.wrong_type("prompt", prompt, "a string")
    line.prompt = checks.items("messages", messages) if prompt is None else prompt
    line.settings = settings
