import json
from functools import cache
from typing import NamedTuple

import pytest

from tests.executor import models
from tests.support import MODEL
from trt_sampler import cli
from trt_sampler.executor import load_model, load_tokenizer
from trt_sampler.text import vocabulary

SHARED = {MODEL: models.tokenizer, "thinker": models.thinker}  # names for the small model, with their tokenizers
token_bytes = cache(vocabulary._token_bytes)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, on the CPU and the small model unless the arguments say otherwise."""

    def shared_model(name, device, dtype):
        return models.model(device.type) if name in SHARED else load_model(name, device, dtype)

    def shared_tokenizer(name):
        return SHARED[name]() if name in SHARED else load_tokenizer(name)

    monkeypatch.setattr("trt_sampler.cli.model.load_model", shared_model)
    monkeypatch.setattr("trt_sampler.cli.model.load_tokenizer", shared_tokenizer)
    monkeypatch.setattr("trt_sampler.cli.detect.load_tokenizer", shared_tokenizer)
    monkeypatch.setattr(vocabulary, "_token_bytes", token_bytes)

    def run(name, *arguments):
        capsys.readouterr()
        on_cpu = [] if name == "detect" else ["--device", "cpu"]
        status = cli.main([name, "--model", MODEL, *on_cpu, *map(str, arguments)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def answers(command, tmp_path):
    """The records for these lines of `generate --input`."""

    def run(lines, *flags):
        (path := tmp_path / "in.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
        status, out, _ = command("generate", "--input", path, *flags)
        records = list(map(json.loads, out.splitlines()))
        assert status == any(record.get("error") for record in records)
        return records

    return run
