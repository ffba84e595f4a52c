"""`generate --input`: a file of prompts in, JSON Lines out, in the file's order."""

import argparse
from collections import deque
from collections.abc import Mapping
from typing import Any

from trt_sampler.cli import terminal
from trt_sampler.cli.answers import Answers
from trt_sampler.cli.prompt_file import Line, read_lines
from trt_sampler.cli.session import Session


def run(args: argparse.Namespace, defaults: Mapping[str, Any]) -> int:
    """Returns 1 if any line failed. A file without one good line loads no model."""
    lines = read_lines(args.input, defaults)
    requests = [line.request for line in lines if line.request]
    session = Session(args, requests) if requests else None
    with Answers(args, lines) as answers:
        if session:
            _generate(session, lines, answers)
    terminal.note(f"answered {len(lines) - answers.failed} of {len(lines)} lines")
    if session:
        session.report_drafts()
    return int(answers.failed > 0)


def _generate(session: Session, lines: list[Line], answers: Answers) -> None:
    """Submits only as far ahead as keeps the batch full, so that a long file's first answers come at once."""
    executor, unread = session.executor, deque(lines)
    active = 0
    while unread or active:
        while unread and active < executor.sampler.args.max_num_sequences:
            line = unread.popleft()
            try:
                if line.request:
                    line.generation = session.submit(line.prompt, line.request, raw=line.is_openai)
                    active += 1
            except (ImportError, ValueError) as error:
                line.error = str(error)
        active -= sum(generation.finished for generation in executor.step())
        answers.write_ready()
