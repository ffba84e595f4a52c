"""The command's flags and keys for forced tokens, the thinking budget and loops."""

import json

import pytest

from tests.cli.test_batch import read
from tests.cli.test_openai_batch import MESSAGES, request
from tests.executor import models
from tests.executor.test_loops import LIST
from trt_sampler.executor import load_tokenizer

LOOPS = json.dumps({"max_pattern_size": 2, "min_count": 3})


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """The small model with tags, which take two of its unused ids."""
    folder = tmp_path_factory.mktemp("thinker")
    models.model("cpu").save_pretrained(folder)
    tokenizer = load_tokenizer(models.MODEL)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


def ids_of(text):
    return json.dumps(models.tokenizer().encode(text))


def answers(command, tmp_path, lines, *flags):
    (tmp_path / "in.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
    return list(map(json.loads, command("generate", "--input", tmp_path / "in.jsonl", *flags).out.splitlines()))


@pytest.mark.model
def test_a_budget_finds_the_tokenizers_tags(command, thinker, tmp_path):
    flags = ("--model", thinker, "--max-tokens", 4, "--allowed-token-ids", ids_of("."))
    assert command("generate", "Hi<think>", *flags, "--thinking-budget", 2).out == "..</think>.\n"
    prompt = {"prompt": "Hi<think>"}
    lines = [
        prompt,
        prompt | {"thinking_budget": 0},
        prompt | {"thinking_budget": None},
        prompt | {"thinking_token_budget": 1, "thinking_budget": None},
        prompt | {"thinking_forced_ids": [*json.loads(ids_of("!")), len(models.tokenizer()) + 1]},
        request("/v1/completions", **prompt, thinking_token_budget=3),
        request("/v1/completions", **prompt, thinking_token_budget=-1),
    ]
    texts = [
        record["outputs"][0]["text"] for record in answers(command, tmp_path, lines, *flags, "--thinking-budget", 2)
    ]
    assert texts == ["..</think>.", "</think>...", "....", ".</think>..", "..!</think>", "...</think>", "...."]


@pytest.mark.model
def test_explain_shows_a_spent_budget(command, thinker):
    out = command("explain", "Hi<think>", "--after", " so", "--model", thinker, "--thinking-budget", 1, "--top", 1).out
    _, best, forced, _ = out.splitlines()
    assert best.endswith("removed by thinking_token_budget")
    assert (forced.split()[0], forced.split()[-1]) == ("'</think>'", "drawn")


@pytest.mark.model
def test_without_tags_the_command_says_so_and_only_that_line_fails(command, tmp_path):
    status, out, err = command("generate", "Hi", "--thinking-budget", 2)
    assert (status, out) == (1, "")
    assert "the model's tokenizer has no tokens such as <think>" in err
    own = {"thinking_start_ids": json.loads(ids_of("(")), "thinking_end_ids": json.loads(ids_of(")"))}
    lines = [{"prompt": "("}, {"prompt": "(", **own}]
    lacking, served = answers(command, tmp_path, lines, "--thinking-budget", 0, "--max-tokens", 1)
    assert ("has no tokens such as" in lacking["error"], served["outputs"][0]["text"]) == (True, ")")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"thinking_budget": -1}, "thinking_token_budget must be in"),
        ({"thinking_budget": 1, "thinking_token_budget": 2}, "are one setting"),
        ({"thinking_budget": 1, "thinking_start_ids": [3]}, "needs thinking_end_ids"),
        ({"thinking_forced_ids": [3]}, "cannot act without thinking_token_budget"),
        ({"dry_breakers": [":"]}, "did you mean 'dry_breaker'"),
    ],
    ids=str,
)
def test_a_bad_line_is_refused_before_any_model_loads(tmp_path, fields, message):
    (line,) = read(tmp_path, json.dumps({"prompt": "a", **fields}).encode())
    assert message in line.error


@pytest.mark.model
def test_breaker_strings_come_from_flags_lines_and_bodies_and_size_the_sampler(command, tmp_path):
    lines = [
        {"prompt": LIST},
        {"prompt": LIST, "dry_breaker": None},
        {"prompt": LIST, "dry_breaker": ["e!", "4:"]},  # thousands of tokens end with "e"
        request("/v1/completions", prompt=LIST, dry_sequence_breakers=["?"]),
        {"prompt": LIST, "dry_breaker": ""},
    ]
    flags = ("--dry-multiplier", 50, "--dry-allowed-length", 1, "--max-tokens", 1, "--temperature", 0)
    *served, refused = answers(command, tmp_path, lines, *flags, "--dry-breaker", ":")
    assert [record["outputs"][0]["text"] == " yes" for record in served] == [True, False, True, False]
    assert "dry_breaker cannot hold an empty string" in refused["error"]


@pytest.mark.model
def test_a_loop_is_named_in_the_summary_and_in_records(command, tmp_path):
    flags = ("--allowed-token-ids", ids_of("."), "--forced-token-ids", ids_of("Oh"))
    status, out, err = command("generate", "Hi", *flags, "--repetition-detection", LOOPS)
    assert (status, out, "ended by repetition" in err) == (0, "Oh...\n", True)
    line = request("/v1/completions", prompt=MESSAGES[0]["content"], repetition_detection=json.loads(LOOPS))
    (record,) = answers(command, tmp_path, [line], *flags)
    assert (record["outputs"][0]["text"], record["outputs"][0]["finish_reason"]) == ("Oh...", "repetition")


@pytest.mark.model
def test_json_that_a_loop_cuts_or_a_forced_token_breaks_is_an_error(command, tmp_path):
    pytest.importorskip("xgrammar")
    dot, end = json.loads(ids_of(".")), models.tokenizer().eos_token_id
    lines = [
        {"json_schema": {"type": "string"}, "logit_bias": {dot[0]: 99}, "repetition_detection": json.loads(LOOPS)},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": [*dot, end]},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": dot, "max_tokens": 2},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": json.loads(ids_of("false"))},
    ]
    looped, ended, cut, kept = answers(command, tmp_path, [{"prompt": "Hi", **line} for line in lines])
    assert "the JSON is incomplete: repetition detection ended it" in looped["error"]
    assert ended["error"] == cut["error"] == "the text does not follow the schema, which gives way to a forced token"
    assert ("error" in kept, kept["outputs"][0]["text"]) == (False, "false")
