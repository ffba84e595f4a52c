"""Prints text that a model or a file wrote, without letting it steer the terminal."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_PATIENCE = 3.0  # seconds
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_VISIBLE = {code: repr(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}


def shown(text: str, file: TextIO) -> str:
    """For a terminal, with control characters such as ESC spelled out. A pipe or a file gets the text as it is."""
    return text.translate(_VISIBLE) if file.isatty() else text


def answer(text: str, end: str = "\n") -> None:
    print(shown(text, sys.stdout), end=end, flush=True)


def note(message: str) -> None:
    """Everything but the answer goes to stderr."""
    print(shown(message, sys.stderr), file=sys.stderr, flush=True)


@contextmanager
def starting_kernels() -> Iterator[None]:
    """Says why, if a sampler that builds FlashInfer's kernels takes long to start."""
    timer = threading.Timer(_PATIENCE, note, ["waiting for FlashInfer: at first use it compiles, which takes minutes"])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
