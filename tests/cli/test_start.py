"""What the command says before its work, and `--system`."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import trt_sampler
from tests.executor import models
from tests.support import MODEL
from trt_sampler import cli
from trt_sampler.cli import terminal

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"


def python(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_version_and_a_wrong_flag_need_no_torch():
    out = python("""
import contextlib, runpy, sys
sys.modules["torch"] = None
for words in ("--version", "--help", "generate --help", "explain -h", "detect -h", "doctor -h", "generate --n x"):
    sys.argv[1:] = words.split()
    with contextlib.suppress(SystemExit):
        runpy.run_module("trt_sampler", run_name="__main__")
""")
    assert out.startswith("trt-sampler 0.")
    assert (out.count("usage: trt-sampler"), out.count("--repetition-penalty X")) == (5, 2)


def test_the_package_finds_its_names():
    assert [getattr(trt_sampler, name).__name__ for name in trt_sampler.__all__] == trt_sampler.__all__
    assert set(trt_sampler.__all__) <= set(dir(trt_sampler))
    with pytest.raises(AttributeError, match="no attribute 'Sampler'"):
        _ = trt_sampler.Sampler


def test_a_slow_start_is_explained(monkeypatch):
    told = threading.Event()
    monkeypatch.setattr(terminal, "_PATIENCE", 0)
    monkeypatch.setattr(terminal, "note", lambda message: "FlashInfer" in message and told.set())
    with terminal.starting_kernels():
        assert told.wait(30)


@pytest.mark.model
@pytest.mark.parametrize(("flags", "builds"), [([], 0), (["--on-build-failure", "warn"], 1)])
def test_flashinfers_kernels_are_built_only_on_request(command, mocker, flags, builds):
    warm_up = mocker.patch("trt_sampler.sampling_utils.warm_up_flashinfer")
    assert (command("generate", "Hi", "--max-tokens", 1, *flags).status, warm_up.call_count) == (0, builds)


@pytest.fixture
def templated(monkeypatch):
    tokenizer = models.tokenizer()
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATE)
    return tokenizer


@pytest.mark.model
def test_system_goes_before_each_conversation_that_has_none(command, templated, tmp_path):
    user, own = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Own."}
    lines = [{"prompt": "Hi"}, {"messages": [user]}, {"messages": [own, user]}, {"body": {"prompt": "Hi"}}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, [*lines, {"messages": []}])))
    result = command("generate", "--input", path, "--system", "{{ 1 }}", "--max-tokens", 0, "--prompt-logprobs", 0)
    *records, empty = map(json.loads, result.out.splitlines())
    prompts = [templated.decode(record["prompt_token_ids"]) for record in records]
    assert prompts == ["[system] {{ 1 }}[user] Hi"] * 2 + ["[system] Own.[user] Hi", "Hi"]
    assert "messages must be" in empty["error"]
    assert result.err.startswith(f"loading {MODEL}\n")


@pytest.mark.model
def test_explain_takes_system_too(command, templated):
    assert command("explain", "Hi", "--system", "A").out == command("explain", "[system] A[user] Hi", "--raw").out != ""


@pytest.mark.model
def test_system_needs_a_chat_template(command):
    result = command("generate", "Hi", "--system", "Be brief.")
    assert (result.status, result.out, "--system needs a chat template" in result.err) == (1, "", True)


def test_system_and_raw_exclude_each_other(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["generate", "Hi", "--system", "A", "--raw"])
    assert "not allowed with" in capsys.readouterr().err
