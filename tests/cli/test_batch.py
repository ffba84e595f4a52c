"""`trt-sampler generate --input`."""

import itertools
import json
import signal

import pytest

from tests.executor.models import PROMPTS, complete, make_executor
from trt_sampler.cli import records
from trt_sampler.cli.prompt_file import read_lines
from trt_sampler.executor import Executor

FIRST, SECOND = '{"prompt": "café\u2028au lait", "top_k": 3.0}', '{"id": 7, "prompt": "b", "max_tokens": null}'


def read(tmp_path, data, **defaults):
    (tmp_path / "prompts.jsonl").write_bytes(data)
    return read_lines(str(tmp_path / "prompts.jsonl"), defaults)


@pytest.mark.parametrize(
    ("text", "encoding", "numbers"),
    [
        pytest.param("{}\n{}\n", "utf-8", [1, 2], id="plain"),
        pytest.param("{}\n{}", "utf-8", [1, 2], id="no final newline"),
        pytest.param("{}\r\n{}\r\n", "utf-8-sig", [1, 2], id="BOM and CRLF"),
        pytest.param("{}\r{}\r", "utf-8", [1, 2], id="CR"),
        pytest.param("\n {} \n \t\n{}\n\n", "utf-8", [2, 4], id="blank lines"),
        pytest.param("{}\r\n{}\r\n", "utf-16", [1, 2], id="UTF-16"),
        pytest.param("{}\n\ufeff{}\n", "utf-8-sig", [1, 2], id="joined files"),
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, text, encoding, numbers):
    lines = read(tmp_path, text.format(FIRST, SECOND).encode(encoding), top_k=9, max_tokens=5)
    assert [line.number for line in lines] == numbers
    assert [(x.id, x.prompt, x.request.params.top_k, x.request.params.max_tokens) for x in lines] == [
        (None, "café\u2028au lait", 3, 5),
        (7, "b", 9, 256),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON at column 15"),
        (b'{"prompt": "caf\xe9"}', "column 16 is not UTF-8"),
        (b'"a"', "a line must be an object"),
        (b"{}", 'give either "prompt" or "messages"'),
        (b'{"prompt": 1}', "prompt must be a string"),
        (b'{"messages": "a"}', "messages must be a list"),
        (b'{"prompt": "a", "temprature": 1}', "did you mean 'temperature'"),
        (b'{"prompt": "a", "top_k": "5"}', "top_k must be an integer, got '5'"),
        (b'{"prompt": "a", "top_k": 1, "top_k": 2}', "'top_k' is given 2 times"),
        pytest.param(b"[" * 100_000, "recursion", id="nested without end"),
    ],
)
def test_a_bad_line_keeps_its_fault_to_itself(tmp_path, line, message):
    before, bad, after = read(tmp_path, b"\n".join([FIRST.encode(), line, SECOND.encode()]))
    assert (before.error, bad.number, bad.request, after.error) == (None, 2, None, None)
    assert message in bad.error


LONG = "x" * 10_000


@pytest.mark.model
def test_no_error_shows_a_key_or_more_than_a_line_of_the_input(answers):
    pytest.importorskip("xgrammar")
    secret = {"prompt": "a", "watermark_key": 123456789}
    lines = [
        [secret],
        json.dumps(json.dumps(secret)),
        {"body": json.dumps(secret)},
        {"prompt": "a", LONG: 1},
        f'{{"{LONG}": 1, "{LONG}": 2}}',
        {"body": {}, LONG: 1},
        {"body": {}, "url": LONG},
        {"body": {"prompt": "a", LONG: 1}},
        {"prompt": "a", "stop": "\ufffd" + LONG[:1000]},
        {"prompt": "a", "json_schema": {"type": LONG}},
        {"prompt": "a", "json_schema": {"const": 1, "not": {"const": 1, "title": LONG}}},
    ]
    errors = [str(record["error"]) for record in answers(lines)]
    assert [error for error in errors if len(error) > 300 or "56789" in error] == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_file_that_is_cut_inside_a_character_loses_only_its_last_line(tmp_path, encoding):
    whole, cut = read(tmp_path, f"{FIRST}\r\n{SECOND}".encode(encoding)[:-5])
    assert (whole.prompt, whole.error, cut.request) == ("café\u2028au lait", None, None)
    assert "cut short" in cut.error


def test_a_replacement_character_in_a_prompt_is_text(tmp_path):
    (line,) = read(tmp_path, '{"prompt": "a\ufffd"}'.encode())
    assert line.prompt == "a\ufffd"


@pytest.mark.parametrize(("data", "message"), [(b"\r\n", "holds no prompts"), (b"[\n{}\n]\n", "is a JSON array")])
def test_a_file_without_lines_of_prompts_is_an_error(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)


@pytest.mark.model
def test_answers_keep_the_files_order_and_bad_lines_cost_no_other(command, tmp_path):
    lines = [
        {"id": "long", "prompt": PROMPTS[0], "max_tokens": 9},
        {"prompt": "a", "top_p": 7},
        {"prompt": "a", "allowed_token_ids": [10**6]},
        {"prompt": PROMPTS[1], "temperature": 1, "seed": 3, "logit_bias": {"13": -100}},
        {"prompt": "a", "n": 10**5, "temperature": 1},
        {"messages": [{"role": "user", "content": "a"}]},
        {"prompt": PROMPTS[4], "beams": 2},
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    status, out, err = command("generate", "--input", path, "--max-tokens", 3, "--batch-size", 2)
    answers = list(map(json.loads, out.splitlines()))

    executor = make_executor(max_beam_width=2)
    expected = {
        1: complete(executor, PROMPTS[0], max_tokens=9),
        4: complete(executor, PROMPTS[1], max_tokens=3, temperature=1, seed=3, logit_bias={13: -100}),
        7: complete(executor, PROMPTS[4], max_tokens=3, use_beam_search=True, best_of=2),
    }
    assert [record["line"] for record in answers] == [1, 2, 3, 4, 5, 6, 7]
    assert {r["line"]: r["outputs"][0]["text"] for r in answers if "error" not in r} == {
        number: completions[0].text for number, completions in expected.items()
    }
    assert (status, answers[0]["id"], answers[3]["seed"]) == (1, "long", 3)
    assert [number for number in range(1, 8) if f"{path}, line {number}: " in err] == [2, 3, 5, 6]
    assert "answered 3 of 7 lines" in err


@pytest.mark.model
def test_the_sampler_is_sized_to_the_lines(command, tmp_path):
    lines = [{"logprobs": 40}, {"stop_token_ids": list(range(1, 257))}, {"logprobs": 2049}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "a", **line}) for line in lines))
    logprobs, stops, too_many = map(
        json.loads, command("generate", "--input", path, "--max-tokens", 1).out.splitlines()
    )
    assert len(logprobs["outputs"][0]["top_logprobs"][0]) == 40
    assert len(stops["outputs"][0]["token_ids"]) == 1
    assert too_many["error"] == "logprobs asks for 2049, more than Args.max_logprobs=2048"


def call_number(monkeypatch, owner, name, number, action):
    """Makes that call of a function do `action` first."""
    function, calls = getattr(owner, name), itertools.count(1)

    def replacement(*arguments, **options):
        if next(calls) == number:
            action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, replacement)


@pytest.fixture
def in_foreground():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def out_of_memory():
    raise RuntimeError("out of memory")


def run_lengths(command, tmp_path, lengths):
    """Returns the status, the numbers of the lines that got a record, and stderr."""
    (path := tmp_path / "prompts.jsonl").write_text(
        "\n".join(json.dumps({"prompt": "a", "max_tokens": n}) for n in lengths)
    )
    status, out, err = command("generate", "--input", path, "--batch-size", 2, "--ignore-eos")
    return status, [json.loads(record)["line"] for record in out.splitlines()], err


@pytest.mark.model
@pytest.mark.usefixtures("in_foreground")
@pytest.mark.parametrize(("mishap", "expected"), [(ctrl_c, 130), (out_of_memory, 1)])
def test_answers_behind_a_slow_line_survive_a_mishap(command, tmp_path, monkeypatch, mishap, expected):
    call_number(monkeypatch, Executor, "step", 3, mishap)
    status, written, err = run_lengths(command, tmp_path, [100, 1, "bad", 1, 1, 1, 1, "bad"])
    assert (status, written) == (expected, [2, 3, 4, 8])
    assert "no answer to lines 1, 5-7\n" in err


@pytest.mark.model
@pytest.mark.usefixtures("in_foreground")
def test_ctrl_c_while_a_record_is_written_neither_loses_nor_repeats_it(command, tmp_path, monkeypatch):
    call_number(monkeypatch, records, "dumps", 1, ctrl_c)
    status, written, err = run_lengths(command, tmp_path, [1, 1, 1])
    assert (status, written) == (130, [1, 2])
    assert "no answer to line 3\n" in err
