"""Reads a JSON Lines file of prompts. A fault stays with its line."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_sampler.cli import json_lines, openai_batch
from trt_sampler.cli.settings import Settings, as_flags
from trt_sampler.common import checks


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
    return [_read_line(number, row, defaults) for number, row in json_lines.read_rows(path, "prompts")]


def _read_line(number: int, row: str, defaults: Mapping[str, Any]) -> Line:
    line = Line(number)
    try:
        _fill(line, json_lines.parse(row), defaults)
    except (RecursionError, ValueError) as error:
        line.error = str(error)
    return line


def _fill(line: Line, fields: Any, defaults: Mapping[str, Any]) -> None:
    if not isinstance(fields, dict):
        raise checks.wrong_type("a line", fields, 'an object such as {"prompt": "Hello"}')
    line.id = fields.pop("id", None)
    if openai_batch.is_request(fields):
        line.custom_id, line.raw = fields.get("custom_id"), True
        line.id = line.custom_id if line.id is None else line.id
        fields = openai_batch.translate(fields, defaults)
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    settings = Settings.parse({**defaults, **as_flags(fields)})
    if (prompt is None) == (messages is None):
        raise ValueError('give either "prompt" or "messages"')
    if prompt is not None and not isinstance(prompt, str):
        raise checks.wrong_type("prompt", prompt, "a string")
    line.prompt = checks.items("messages", messages) if prompt is None else prompt
    line.settings = settings
