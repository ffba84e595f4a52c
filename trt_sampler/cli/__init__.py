"""The `trt-sampler` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from trt_sampler.cli import doctor, explain, generate, terminal

__all__ = ["build_parser", "main"]

_COMMANDS = {"generate": generate, "explain": explain, "doctor": doctor}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trt-sampler", description="Run a language model on an exact token sampler.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 after an error, or 130 after Ctrl-C. argparse exits with 2 on a wrong flag."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack what the model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has left, and the flush at exit must not complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if os.environ.get("TRT_SAMPLER_TRACEBACK"):
            raise
        terminal.note(f"trt-sampler: error: {error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
