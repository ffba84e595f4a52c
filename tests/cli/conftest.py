from typing import NamedTuple

import pytest

from tests.support import MODEL
from trt_sampler import cli


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the command in this process, on the CPU and the small model unless the arguments say otherwise."""

    def run(name, *arguments):
        capsys.readouterr()
        on_cpu = [] if name == "detect" else ["--device", "cpu"]
        status = cli.main([name, "--model", MODEL, *on_cpu, *map(str, arguments)])
        return Result(status, *capsys.readouterr())

    return run
