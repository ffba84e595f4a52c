"""An answer with a schema is valid JSON or an error, and no thought or forced token breaks it."""

import json

import pytest

from tests.cli.test_openai_batch import request
from tests.executor import models

pytest.importorskip("xgrammar")
pytestmark = pytest.mark.model

TOWN = {"type": "object", "properties": {"town": {"const": "Bergen"}}, "required": ["town"]}
BERGEN = '{"town": "Bergen"}'
LOOPS = {"max_pattern_size": 2, "min_count": 3}


def ids(text):
    return models.thinker().encode(text)


def text(record):
    assert not record.get("error")
    return record["outputs"][0]["text"]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "items": {"const": 1}, "minItems": 3, "maxItems": 3, "uniqueItems": True}, "uniqueItems"),
        ({"enum": ["a"], "not": {"const": "a"}}, "not"),
        (TOWN | {"required": ["town", "zip"]}, "required"),
        ({"type": "string", "pattern": "^elephant$", "maxLength": 3}, "maxLength"),
        ({"const": "2023-02-31", "format": "date"}, "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_that_the_grammar_misses_fails_the_answer(command, tmp_path, schema, keyword):
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    status, _, err = command("generate", "Hi", "--json-schema", tmp_path / "schema.json")
    assert status == 1
    assert f"the answer does not follow the schema: '{keyword}' fails at $" in err


def test_a_reference_is_never_fetched(answers, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "string"}')
    (record,) = answers([{"prompt": "Hi", "json_schema": {"const": 1, "not": {"$ref": other.as_uri()}}}])
    assert "Unresolvable" in record["error"]


def test_a_loop_cuts_the_json_and_forced_tokens_must_begin_it(answers):
    lines = [
        {"json_schema": {"type": "string"}, "logit_bias": {ids(".")[0]: 99}, "repetition_detection": LOOPS},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": ids(".")},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": ids("f<|endoftext|>")},
        {"json_schema": {"type": "boolean"}, "forced_token_ids": ids("false<|endoftext|>")},
    ]
    looped, broken, ended, kept = answers([{"prompt": "Hi", **line} for line in lines])
    assert "the JSON is incomplete: repetition detection ended it" in looped["error"]
    assert "forced_token_ids are not the beginning of any JSON" in broken["error"]
    assert "does not follow the schema" in ended["error"]
    assert text(kept) == "false"


@pytest.mark.parametrize("flags", [[], ["--draft-model", "thinker"]], ids=["plain", "drafts"])
def test_the_thought_is_free_and_the_schema_holds_from_its_end(answers, flags):
    dots = {ids(".")[0]: 50}
    eager = dots | {ids("<think>")[0]: 99}
    own_tags = {"thinking_start_ids": ids(" one two"), "thinking_end_ids": ids(" three four")}
    lines = [
        {"prompt": "Hi<think>"},
        {"prompt": "Hi<think>", "logit_bias": dots | {ids("<|endoftext|>")[0]: 99}},
        {"prompt": "Hi", "forced_token_ids": ids("<think>")},
        {"prompt": "Hi", "logit_bias": {ids(" one")[0]: 45, ids(" two")[0]: 40} | dots, **own_tags},
        {"prompt": "<think>a</think>", "logit_bias": {ids("<think>")[0]: -99}},
        {"prompt": "Hi<think>", "thinking_budget": 0, "json_schema": {"enum": ["<think>a b"]}, "logit_bias": eager},
        {"prompt": "Hi<think>", "max_tokens": 2},
    ]
    flags = ["--model", "thinker", "--raw", "--thinking-budget", 2, "--max-tokens", 24, *flags]
    *whole, cut = answers([{"json_schema": TOWN, "logit_bias": dots} | line for line in lines], *flags)
    assert list(map(text, whole)) == [
        f"..</think>{BERGEN}",
        f"..</think>{BERGEN}",
        f"<think>..</think>{BERGEN}",
        f" one two.. three four{BERGEN}",
        BERGEN,
        '</think>"<think>a b"',
    ]
    assert "the JSON is incomplete: max_tokens" in cut["error"]


def test_a_chats_content_is_the_json_without_the_thought(answers):
    form = {"type": "json_schema", "json_schema": {"name": "town", "schema": TOWN}}
    line = request(messages=[{"role": "user", "content": "Hi"}], response_format=form, thinking_token_budget=1)
    (record,) = answers([line], "--model", "thinker", "--forced-token-ids", ids("<think> é"))
    message = record["response"]["body"]["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("<think> é</think>", BERGEN)
