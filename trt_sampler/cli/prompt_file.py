"""Reads a JSON Lines file of prompts. A fault stays with its line."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_sampler.cli import json_lines, openai_batch
from trt_sampler.cli.request import CliRequest, as_flags
from trt_sampler.common import checks
from trt_sampler.executor import Generation


@dataclass
class Line:
    """Has either a `request` or an `error`. `id` is the user's own, and is passed through.

    is_openai:  it is a line of OpenAI's batch files, whose `prompt` is text to continue, whatever the flags say.
    echo:       its answer repeats that prompt.
    generation: from when the request is submitted until its answer is written.
    """

    number: int
    id: Any = None
    custom_id: Any = None
    prompt: Any = None
    is_openai: bool = False
    echo: bool = False
    request: CliRequest | None = None
    error: str | None = None
    generation: Generation | None = None

    @property
    def label(self) -> dict[str, Any]:
        """The keys that tie a record to this line."""
        keys = {"line": self.number, "id": self.id, "custom_id": self.custom_id}
        return {key: value for key, value in keys.items() if value is not None}


def read_lines(path: str, defaults: Mapping[str, Any]) -> list[Line]:
    """The lines that are not blank, with their settings laid over `defaults`. The path "-" is stdin."""
    lines: list[Line] = []
    first_with: dict[str, int] = {}
    for number, row in json_lines.read_rows(path, "prompts"):
        line = Line(number, is_openai=bool(lines) and lines[-1].is_openai)  # for a line that cannot be read
        try:
            _fill(line, json_lines.parse(row, '{"prompt": "Hello"}'), defaults)
        except (RecursionError, ValueError) as error:
            line.error = str(error)
        if line.custom_id is not None and (first := first_with.setdefault(repr(line.custom_id), number)) != number:
            line.request, line.error = None, f"custom_id {checks.shown(line.custom_id)} is also that of line {first}"
        lines.append(line)
    return lines


def _fill(line: Line, fields: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    line.id, line.is_openai = fields.pop("id", None), "body" in fields or "custom_id" in fields
    if line.is_openai:
        line.custom_id = fields.get("custom_id")
        line.id = line.custom_id if line.id is None else line.id
        fields, line.echo = openai_batch.translate(fields, defaults), bool(fields["body"].get("echo"))
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    request = CliRequest.parse({**defaults, **as_flags(fields)})
    if (prompt is None) == (messages is None):
        raise ValueError('give either "prompt" or "messages"')
    if prompt is not None and not isinstance(prompt, str):
        raise checks.wrong_type("prompt", prompt, "a string")
    line.prompt = checks.items("messages", messages) if prompt is None else prompt
    line.request = request
