"""OpenAI's batch files as `--input`."""

import json
import re

import pytest

from tests.cli.test_batch import read
from tests.executor import models
from trt_sampler import SamplingParams

MESSAGES = [{"role": "user", "content": "Hi"}]


def request(url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": "r-1", "method": "POST", "url": url, "body": {"model": "any", **body}})


@pytest.mark.parametrize(
    ("body", "flags", "expected"),
    [
        pytest.param({}, {}, {"temperature": 1, "max_tokens": 256}, id="chat's defaults"),
        pytest.param({"messages": None, "prompt": "a"}, {}, {"temperature": 1, "max_tokens": 16}, id="completions'"),
        pytest.param(
            {"temperature": None},
            {"temperature": 0, "max_tokens": 5, "seed": 2},
            {"temperature": 0, "max_tokens": 5, "seed": 2},
            id="flags before OpenAI's defaults",
        ),
        pytest.param(
            {"temperature": 0.5, "max_completion_tokens": 7, "n": 1, "logprobs": False},
            {"temperature": 2, "max_tokens": 5, "n": 3, "logprobs": 2},
            {"temperature": 0.5, "max_tokens": 7},
            id="the body before the flags",
        ),
        pytest.param(
            {"logprobs": True, "top_logprobs": 3.0, "logit_bias": {"13": -100}, "max_tokens": 2},
            {},
            {"temperature": 1, "logprobs": 3, "logit_bias": {13: -100}, "max_tokens": 2},
            id="OpenAI's spellings",
        ),
    ],
)
def test_a_body_gives_the_lines_settings(tmp_path, body, flags, expected):
    (line,) = read(tmp_path, request(**{"messages": MESSAGES, **body}).encode(), **flags)
    assert (line.error, line.id) == (None, "r-1")
    assert line.settings.params == SamplingParams(**expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (request("/v1/embeddings", input="a"), "url must be .* got '/v1/embeddings'"),
        (request(messages=MESSAGES, tools=[{"type": "function"}]), "does not support tools"),
        (request(messages=MESSAGES, temprature=1), "in the body: unknown settings?:? '?temprature'?$"),
        (request(prompt=["a", "b"]), "prompt must be a string"),
        ('{"custom_id": "r-1", "body": "{}"}', "body must be an object"),
        ('{"custom_id": "r-1", "body": {"prompt": "a"}, "top_k": 1}', "'top_k' cannot stand beside"),
    ],
    ids=["url", "tools", "unknown", "prompts", "body", "outside the body"],
)
def test_what_cannot_be_served_is_named_without_loading_a_model(command, tmp_path, text, message):
    (path := tmp_path / "batch.jsonl").write_text(text)
    status, out, _ = command("generate", "--input", path, "--model", "./no-such-folder")
    record = json.loads(out)
    assert (status, record["custom_id"]) == (1, "r-1")
    assert re.search(message, record["error"])


@pytest.mark.model
def test_chats_and_completions_are_answered_with_their_stops_and_formats(command, tmp_path):
    pytest.importorskip("xgrammar")
    models.model("cpu").save_pretrained(tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "yes"}}}
    only = {str(models.tokenizer().encode(" no")[0]): 100}
    lines = [
        request(messages=MESSAGES, response_format=form),
        request("/v1/completions", prompt="Hi", logit_bias=only, stop=["o n"], response_format={"type": "text"}),
    ]
    (path := tmp_path / "batch.jsonl").write_text("\n".join(lines))
    status, out, _ = command("generate", "--input", path, "--model", tmp_path, "--prompt-logprobs", 0)
    records = list(map(json.loads, out.splitlines()))
    assert (status, [record["outputs"][0]["text"] for record in records]) == (0, ['"yes"', " n"])
    assert [models.tokenizer().decode(record["prompt_token_ids"]) for record in records] == ["Q: Hi A:", "Hi"]
