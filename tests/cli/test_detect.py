"""`generate` with a watermark, and `trt-sampler detect`."""

import io
import json
import random
import re
import sys

import pytest

from tests.cli.test_batch import read
from tests.executor import models
from tests.project.test_watermark_format import GOLDEN
from trt_sampler.integrations.watermark_key import VARIABLE
from trt_sampler.watermark import detect

KEY = 9876543210987654321
SAMPLED = ("--temperature", 1, "--top-k", 50, "--max-tokens", 40, "--ignore-eos", "--seed", 1)
STORED = GOLDEN["texts"][0]
TEXT = "Café, said the first line.\nThe second line had more to say.\n"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def detected(command, tmp_path, *lines, key=STORED["key"]):
    (tmp_path / "in.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
    status, out, err = command("detect", "--input", tmp_path / "in.jsonl", "--key", key)
    return status, list(map(json.loads, out.splitlines())), err


@pytest.mark.model
def test_what_generate_marks_detect_finds_and_neither_shows_the_key(command, monkeypatch, tmp_path, device):
    monkeypatch.setenv(VARIABLE, hex(KEY))
    marked = command("generate", "Once", *SAMPLED, "--device", device, "--watermark", "--json")
    unmarked = command("generate", "Once", *SAMPLED, "--device", device, "--json")
    texts = [json.loads(result.out)["outputs"][0]["text"] for result in (marked, unmarked)]
    found, missed = (command("detect", "--", text) for text in texts)
    assert (found.status, missed.status) == (0, 0)
    assert re.fullmatch(r"marked: p = \S+e-\d+ over \d+ tokens\n", found.out)
    assert missed.out.startswith("no mark found: p = ")
    assert command("detect", "--key", 1, "--", texts[0]).out.startswith("no mark found")

    _, records, err = detected(command, tmp_path, marked.out, unmarked.out, key=KEY)
    assert [record["outputs"][0]["marked"] for record in records] == [True, False]
    assert err == "found the mark in 1 of 2 texts\n"
    assert not re.search(f"{KEY}|{KEY:x}", "".join([*marked[1:], *found[1:], json.dumps(records)]))


@pytest.mark.model
def test_generate_says_that_greedy_text_is_not_marked(command):
    flags = ("generate", "Once", "--watermark-key", KEY, "--max-tokens", 1)
    assert "this request is greedy" in command(*flags).err
    assert "watermark" not in command(*flags, "--temperature", 1).err


@pytest.mark.parametrize("key", [KEY, str(KEY), hex(KEY), f" {KEY:#X}\n"], ids=repr)
def test_a_line_may_hold_its_key_as_a_string(tmp_path, key):
    (line,) = read(tmp_path, json.dumps({"prompt": "a", "temperature": 1, "watermark_key": key}).encode())
    assert line.request.params.watermark_key == KEY


@pytest.mark.parametrize("key", [float(KEY), KEY * 10, f"{KEY}x", [KEY], True], ids=repr)
def test_a_rounded_or_mistyped_key_is_refused_and_not_shown(command, monkeypatch, tmp_path, key):
    (line,) = read(tmp_path, json.dumps({"prompt": "a", "watermark_key": key}).encode())
    monkeypatch.setenv(VARIABLE, str(key))
    results = [
        command(*words)
        for name, flag in (("generate", ["--watermark"]), ("detect", []))
        for words in ([name, "Hi", *flag], [name, "Hi", "--watermark-key", key])
    ]
    assert [result.status for result in results] == [1] * 4
    for message in (line.error, *(result.err for result in results)):
        assert "must be an integer of at most 64 bits" in message
        assert "76543" not in message


def test_ids_need_no_tokenizer_and_a_bad_line_fails_alone(command, tmp_path):
    ids = STORED["tokens"]
    lines = [
        {"id": "a", "token_ids": ids},
        "",
        {"line": 9, "custom_id": "b", "outputs": [{"text": "", "token_ids": ids[::-1]}, {"token_ids": []}]},
        {"id": 3, "error": "it failed"},
        {"token_ids": [1, -1]},
        "plain text",
        "7",
    ]
    status, (first, second, *bad), err = detected(command, tmp_path, *lines)
    (result,) = first.pop("outputs")
    assert (status, first, result["marked"], result["num_scored"]) == (1, {"line": 1, "id": "a"}, True, 8)
    assert result["p_value"] == pytest.approx(STORED["p_value"], rel=1e-9, abs=0)
    assert (second["line"], second["custom_id"], [each["marked"] for each in second["outputs"]]) == (
        3,
        "b",
        [False] * 2,
    )
    causes = ["there is nothing to test", "token_ids[1] must be in", "not JSON at column 1", "a line must be an object"]
    assert [record["error"][: len(cause)] for record, cause in zip(bad, causes, strict=True)] == causes
    assert ("loading" in err, "line 4: there is nothing" in err, "in 1 of 3 texts" in err) == (False, True, True)


def test_what_texts_share_is_evidence_for_the_first_alone(command, tmp_path):
    rng = random.Random(0)
    shared = rng.choices(range(1000), k=100)
    unlucky = min(range(200), key=lambda key: detect(shared, key=key).p_value)
    texts = [shared + rng.choices(range(1000), k=20) for _ in range(50)]
    assert sum(detect(ids, key=unlucky).p_value < 0.05 for ids in texts) > 25
    _, records, _ = detected(command, tmp_path, *({"token_ids": ids} for ids in texts), key=unlucky)
    results = [record["outputs"][0] for record in records]
    assert sum(result["p_value"] < 0.05 for result in results) < 8
    assert (results[0]["num_scored"], max(result["num_scored"] for result in results[1:])) == (116, 20)


@pytest.mark.model
def test_a_text_gives_one_result_however_it_arrives(command, monkeypatch, tmp_path):
    expected = {"marked": False, **vars(detect(models.tokenizer().encode(TEXT), key=42))}
    (tmp_path / "saved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-8-sig"))))
    for source in ([TEXT], ["--text-file", tmp_path / "saved.txt"], ["--text-file", "-"]):
        assert json.loads(command("detect", *source, "--key", 42, "--json").out) == expected
    chat = {"choices": [{"message": {"role": "assistant", "content": TEXT}}]}
    lines = [{"text": TEXT}, {"choices": [{"text": TEXT}]}, chat, {"response": {"body": chat}}]
    assert [record["outputs"] for record in detected(command, tmp_path, *lines, key=42)[1]] == [[expected]] * 4
    assert command("detect", TEXT, "--key", 42, "--threshold", 1).out.startswith("marked")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", TEXT], f"set {VARIABLE}, or give --watermark-key"),
        (["generate", "Hi", "--watermark"], f"set {VARIABLE}, or give --watermark-key"),
        (["detect", __file__, "--key", 1], "is a file: give it as --text-file"),
        (["detect", "--text-file", "no-such-file", "--key", 1], "no-such-file"),
        (["detect", TEXT, "--key", 1, "--context", 0], "--watermark-context must be in"),
        (["detect", TEXT, "--key", 1, "--threshold", 5], "--threshold must be in"),
        (["detect", TEXT, "--key", 1, "--model", "./no-such-folder"], "there is no such folder"),
        pytest.param(["detect", "Too short", "--key", 1], "needs more than 4 tokens", marks=pytest.mark.model),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_users_error_is_one_line_that_names_the_cause(command, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out) == (1, "")
    assert re.match(f"trt-sampler: error: .*{message}", err.splitlines()[-1])
