"""`generate --input`: a file of prompts in, JSON Lines out, in the file's order."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from trt_sampler.cli import records, terminal
from trt_sampler.cli.prompt_file import Line, read_lines
from trt_sampler.cli.session import Session
from trt_sampler.executor import Generation


def run(args: argparse.Namespace, defaults: Mapping[str, Any]) -> int:
    """Returns 1 if any line failed."""
    lines = read_lines(args.input, defaults)
    session = Session(args, [line.settings for line in lines if line.settings])
    from tqdm import tqdm  # it comes with transformers, whose absence the session has reported by now

    failed = 0
    with tqdm(total=len(lines), unit="prompt", file=sys.stderr, disable=None) as progress:
        for line, result in _answers(session, lines):
            if "error" in result:
                failed += 1
                progress.write(
                    terminal.shown(f"{args.input}, line {line.number}: {result['error']}", sys.stderr), file=sys.stderr
                )
            label = {"line": line.number} | ({} if line.id is None else {"id": line.id})
            progress.write(records.dumps(label | result), file=sys.stdout)
            sys.stdout.flush()
            progress.update()
    terminal.note(f"answered {len(lines) - failed} of {len(lines)} lines")
    session.report_drafts()
    return int(failed > 0)


def _answers(session: Session, lines: list[Line]) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Submits only as far ahead as keeps the batch full, so that a long file's first answers come at once."""
    executor, unread = session.executor, deque(lines)
    pending: deque[tuple[Line, Generation | None]] = deque()
    active = 0
    while unread or pending:
        while unread and active < executor.sampler.args.max_num_sequences:
            line = unread.popleft()
            generation = _submit(session, line)
            pending.append((line, generation))
            active += generation is not None
        active -= sum(generation.finished for generation in executor.step())
        while pending:
            line, generation = pending[0]
            if generation is None or line.settings is None:
                yield line, {"error": line.error}
            elif generation.finished:
                yield line, records.record(generation)
            else:
                break
            pending.popleft()


def _submit(session: Session, line: Line) -> Generation | None:
    try:
        return None if line.settings is None else session.submit(line.prompt, line.settings)
    except (ImportError, ValueError) as error:
        line.error = str(error)
        return None
