"""The command's flags and keys for forced tokens, the thinking budget and loops."""

import json

import pytest

from tests.cli.test_batch import read
from tests.cli.test_openai_batch import MESSAGES, request
from tests.executor import models
from tests.executor.test_loops import LIST

LOOPS = json.dumps({"max_pattern_size": 2, "min_count": 3})


def ids_of(text):
    return json.dumps(models.thinker().encode(text))


@pytest.mark.model
def test_a_budget_finds_the_tokenizers_tags(command, answers):
    flags = ("--model", "thinker", "--raw", "--max-tokens", 4, "--allowed-token-ids", ids_of("."))
    assert command("generate", "Hi<think>", *flags, "--thinking-budget", 2).out == "..</think>.\n"
    prompt, brackets = {"prompt": "Hi<think>"}, {"thinking_start_ids": ids_of("("), "thinking_end_ids": ids_of(")")}
    lines = [
        prompt,
        prompt | {"thinking_budget": 0},
        prompt | {"thinking_budget": None},
        prompt | {"thinking_token_budget": 1, "thinking_budget": None},
        prompt | {"thinking_forced_ids": json.loads(ids_of("!</think>"))},
        request("/v1/completions", **prompt, thinking_token_budget=3),
        request("/v1/completions", **prompt, thinking_token_budget=-1),
        request("/v1/completions", **prompt, vllm_xargs={"thinking_forced_ids": json.loads(ids_of("!</think>"))}),
        request("/v1/completions", prompt="(", thinking_token_budget=1, vllm_xargs=brackets),
    ]
    texts = [record["outputs"][0]["text"] for record in answers(lines, *flags, "--thinking-budget", 2)]
    assert texts[:5] == ["..</think>.", "</think>...", "....", ".</think>..", "..!</think>"]
    assert texts[5:] == ["...</think>", "....", "..!</think>", ".).."]


@pytest.mark.model
def test_explain_shows_a_spent_budget(command):
    out = command(
        "explain", "Hi<think>", "--after", " so", "--model", "thinker", "--raw", "--thinking-budget", 1, "--top", 1
    ).out
    _, best, forced, _ = out.splitlines()
    assert best.endswith("removed by thinking_token_budget")
    assert (forced.split()[0], forced.split()[-1]) == ("'</think>'", "drawn")


@pytest.mark.model
def test_without_tags_the_command_says_so_and_only_that_line_fails(command, answers):
    status, out, err = command("generate", "Hi", "--thinking-budget", 2)
    assert (status, out) == (1, "")
    assert "the model's tokenizer has no tokens such as <think>" in err
    own = {"thinking_start_ids": json.loads(ids_of("(")), "thinking_end_ids": json.loads(ids_of(")"))}
    lines = [{"prompt": "("}, {"prompt": "(", **own}]
    lacking, served = answers(lines, "--thinking-budget", 0, "--max-tokens", 1)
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
def test_breaker_strings_come_from_flags_lines_and_bodies_and_size_the_sampler(answers):
    lines = [
        {"prompt": LIST},
        {"prompt": LIST, "dry_breaker": None},
        {"prompt": LIST, "dry_breaker": ["e!", "4:"]},  # thousands of tokens end with "e"
        request("/v1/completions", prompt=LIST, dry_sequence_breakers=["?"]),
        {"prompt": LIST, "dry_breaker": ""},
    ]
    flags = ("--dry-multiplier", 50, "--dry-allowed-length", 1, "--max-tokens", 1, "--temperature", 0)
    *served, refused = answers(lines, *flags, "--dry-breaker", ":")
    assert [record["outputs"][0]["text"] == " yes" for record in served] == [True, False, True, False]
    assert "dry_breaker cannot hold an empty string" in refused["error"]


@pytest.mark.model
def test_a_loop_is_named_in_the_summary_and_in_records(command, answers):
    flags = ("--allowed-token-ids", ids_of("."), "--forced-token-ids", ids_of("Oh"))
    status, out, err = command("generate", "Hi", *flags, "--repetition-detection", LOOPS)
    assert (status, out, "ended by repetition" in err) == (0, "Oh...\n", True)
    line = request("/v1/completions", prompt=MESSAGES[0]["content"], repetition_detection=json.loads(LOOPS))
    (record,) = answers([line], *flags)
    assert (record["outputs"][0]["text"], record["outputs"][0]["finish_reason"]) == ("Oh...", "repetition")


@pytest.mark.model
def test_a_budget_that_runs_out_inside_a_tool_call_leaves_the_call_whole(command):
    flags = ("--model", "thinker", "--raw", "--max-tokens", 4, "--allowed-token-ids", ids_of("."))
    call = ("--forced-token-ids", ids_of('<tool_call>{"name":'), "--max-tokens", 7)
    assert command("generate", "Hi<think>", *flags, *call, "--thinking-budget", 2).out == '<tool_call>{"name":...\n'


@pytest.mark.model
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_only_the_turn_being_written_can_be_in_a_thought(answers, role):
    def chat(content):
        return {"messages": [{"role": role, "content": content}, *MESSAGES]}

    own = {"thinking_start_ids": json.loads(ids_of(" one two")), "thinking_end_ids": json.loads(ids_of(")"))}
    lines = [chat("Is <think> an HTML tag?"), chat("Count one two three") | own]
    flags = ("--model", "thinker", "--max-tokens", 1, "--allowed-token-ids", ids_of("."), "--thinking-budget", 0)
    assert [record["outputs"][0]["text"] for record in answers(lines, *flags)] == [".", "."]
