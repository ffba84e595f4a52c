"""Reads text files and JSON Lines, however they were saved. A fault stays with its line."""

import codecs
import io
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any, cast

from trt_sampler.common import checks

# Bytes that do not decode become a lone surrogate, which no text holds, so that they spoil only their own line.
_DAMAGE, _MARK_DAMAGE = "\udfff", "trt_sampler.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (_DAMAGE, cast(UnicodeDecodeError, error).end))


def read_text(path: str) -> str:
    """With "\\n" for any line ending. The path "-" is stdin."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    return io.StringIO(data.decode(json.detect_encoding(data), _MARK_DAMAGE), newline=None).read()


def read_rows(path: str, contents: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. `contents` says what an empty file lacks."""
    text = read_text(path)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        raise ValueError(f"{path} is a JSON array: write one object a line, as jq -c '.[]' does")
    # Not `splitlines`, which would end a line at a U+2028 in a string. Joined files have a BOM at each seam.
    rows = (row.strip().lstrip("\ufeff") for row in text.split("\n"))
    if numbered := [(number, row) for number, row in enumerate(rows, 1) if row]:
        return numbered
    raise ValueError(f"{path} holds no {contents}")


def parse(row: str, example: str) -> dict[str, Any]:
    """Raises ValueError with the line's fault. It does not quote the line, which may hold a watermark's key."""
    if _DAMAGE in row:
        raise ValueError(f"column {row.index(_DAMAGE) + 1} is not UTF-8, or is cut short: save the file as UTF-8")
    try:
        fields = json.loads(row, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}. Each line must be one whole object") from None
    if not isinstance(fields, dict):
        raise ValueError(f"a line must be an object such as {example}")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {checks.shown(key)} is given {count} times")
    return dict(pairs)
