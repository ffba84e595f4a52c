"""The `trt-sampler` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from trt_sampler.cli import terminal
from trt_sampler.cli.parser import build_parser

__all__ = ["build_parser", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 after an error, or 130 after Ctrl-C. argparse exits with 2 on a wrong flag."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack what the model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = import_module(f"{__name__}.{args.command}").run(args)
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
