"""Writes the records for a file of prompts in the file's order, and saves all finished ones when the run breaks off."""

import argparse
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from trt_sampler.cli import openai_results, records, terminal
from trt_sampler.cli.prompt_file import Line
from trt_sampler.common.extras import import_extra


class Answers:
    """A context that shows a progress bar. Leaving it, also by Ctrl-C or an error, writes whatever is ready."""

    def __init__(self, args: argparse.Namespace, lines: Sequence[Line]) -> None:
        self.failed = 0
        self._path, self._model = args.input, args.model
        self._unwritten = deque(lines)
        tqdm = import_extra("tqdm", extra="transformers").tqdm
        self._progress = tqdm(total=len(lines), unit="prompt", file=sys.stderr, disable=None)

    def __enter__(self) -> "Answers":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BrokenPipeError):  # nobody reads any more
            self._progress.close()
            return
        with _ctrl_c_put_off():
            with self._progress:
                missing = [line.number for line in self._unwritten if not self._write_if_ready(line)]
            if missing:
                terminal.note(f"{self._path}: no answer to line{'s' * (len(missing) > 1)} {_ranges(missing)}")

    def write_ready(self) -> None:
        """Stops at the first line that still runs."""
        with _ctrl_c_put_off():
            while self._unwritten and self._write_if_ready(self._unwritten[0]):
                self._unwritten.popleft()

    def _write_if_ready(self, line: Line) -> bool:
        generation = line.generation
        if line.error is None and not (generation and generation.finished):
            return False
        result: dict[str, Any] = records.record(generation) if generation else {"error": line.error}
        line.generation = None  # a long file's answers must not pile up
        if "error" in result:
            self.failed += 1
            message = f"{self._path}, line {line.number}: {result['error']}"
            self._progress.write(terminal.shown(message, sys.stderr), file=sys.stderr)
            result |= openai_results.failure(result["error"]) if line.is_openai else {}
        elif generation and line.is_openai:
            chat, echo = not isinstance(line.prompt, str), line.prompt if line.echo else None
            result |= openai_results.success(generation, self._model, chat=chat, echo=echo)
        self._progress.write(records.dumps(line.label | result), file=sys.stdout)
        sys.stdout.flush()
        self._progress.update()
        return True


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Holds a Ctrl-C back until the end, so that no record is cut, lost or written twice."""
    if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)


def _ranges(numbers: list[int]) -> str:
    """Such as "1, 4-9"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
