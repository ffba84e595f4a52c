"""OpenAI's batch files as `--input`."""

import itertools
import json
import re

import pytest

from tests.cli.test_batch import read
from tests.executor import models
from trt_sampler import SamplingParams

MESSAGES = [{"role": "user", "content": "Hi"}]
NUMBERS = itertools.count()


def request(url="/v1/chat/completions", custom_id=None, **body):
    line = {"custom_id": custom_id or f"r-{next(NUMBERS)}", "method": "POST", "url": url}
    return json.dumps(line | {"body": {"model": "any", **body}})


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
    assert (line.error, line.id) == (None, line.custom_id)
    assert line.request.params == SamplingParams(**expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (request("/v1/embeddings", input="a"), "url must be .* got '/v1/embeddings'"),
        (request(messages=MESSAGES, temprature=1), "in the body: unknown settings?:? '?temprature'?$"),
        (request(prompt=["a", "b"]), "prompt must be a string"),
        ('{"custom_id": "r-1", "body": "{}"}', "body must be an object"),
        ('{"custom_id": "r-1", "body": {"prompt": "a"}, "top_k": 1}', "'top_k' cannot stand beside"),
    ],
    ids=["url", "unknown", "prompts", "body", "outside the body"],
)
def test_what_cannot_be_served_is_named_without_loading_a_model(command, tmp_path, text, message):
    (path := tmp_path / "batch.jsonl").write_text(text)
    status, out, _ = command("generate", "--input", path, "--model", "./no-such-folder")
    record = json.loads(out)
    assert (status, record["custom_id"]) == (1, json.loads(text)["custom_id"])
    assert re.search(message, record["error"]["message"])
    assert record["response"] is None


# What the command does with each key of OpenAI's request types. `from_openai` has a test of the sampler's keys.
OF_THE_SAMPLER = {
    *("best_of", "frequency_penalty", "logit_bias", "logprobs", "max_completion_tokens", "max_tokens", "n"),
    *("presence_penalty", "seed", "temperature", "top_logprobs", "top_p", "function_call", "tool_choice"),
}
HONOURED = {"messages", "prompt", "stop", "response_format"}
HARMLESS = {
    *("model", "stream", "stream_options", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
REFUSED = {  # in a chat: a value that asks for nothing, and one that asks for something
    "tools": ([], [{"type": "function"}]),
    "functions": ([], [{"name": "f"}]),
    "suffix": ("", "."),
    "echo": (False, True),
    "audio": (None, {"voice": "alloy"}),
    "modalities": (["text"], ["text", "audio"]),
    "moderation": (None, {"model": "any"}),
    "reasoning_effort": (None, "low"),
    "verbosity": ("medium", "low"),
    "web_search_options": (None, {}),
    # Some that vLLM and SGLang add.
    "continue_final_message": (False, True),
    "add_generation_prompt": (True, False),
    "add_special_tokens": (False, True),
    "chat_template": (None, "{{ 1 }}"),
    "chat_template_kwargs": ({}, {"enable_thinking": False}),
    "documents": ([], [{"text": "a"}]),
    "include_stop_str_in_output": (False, True),
    "skip_special_tokens": (True, False),
    "truncate_prompt_tokens": (None, 1),
    "no_stop_trim": (False, True),
    "lora_path": (None, "adapter"),
}


def test_every_key_of_openais_requests_is_accounted_for():
    openai = pytest.importorskip("openai.types")
    kinds = openai.chat.completion_create_params, openai.completion_create_params
    keys = {key for kind in kinds for key in kind.CompletionCreateParamsStreaming.__annotations__}
    assert keys - {*OF_THE_SAMPLER, *HONOURED, *HARMLESS, *REFUSED} == set()


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_that_would_change_the_answer_is_refused_by_name(tmp_path, key):
    neutral, asking = (read(tmp_path, request(messages=MESSAGES, **{key: x}).encode())[0] for x in REFUSED[key])
    assert (neutral.error, f"does not support {key}" in str(asking.error)) == (None, True)


def test_a_harmless_key_passes_and_one_that_only_the_converter_knows_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_sampler.integrations.openai_api.UNRELATED", [*HARMLESS, "new_key"])
    (line,) = read(tmp_path, request(messages=MESSAGES, new_key=1, **dict.fromkeys(HARMLESS, "a")).encode())
    assert "does not support new_key in" in line.error


def test_a_repeated_custom_id_is_named_and_a_broken_line_is_answered_in_the_files_form(tmp_path):
    line = request(messages=MESSAGES, custom_id="a")
    first, again, broken = read(tmp_path, f"{line}\n{line}\n{line[:-1]}".encode())
    assert (first.error, again.error) == (None, "custom_id 'a' is also that of line 1")
    assert (again.request, broken.is_openai) == (None, True)


@pytest.mark.model
def test_openais_clients_can_read_the_answers(answers):
    pytest.importorskip("xgrammar")
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "yes"}}}
    only = {str(models.tokenizer().encode(" no")[0]): 100}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    called = [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    lines = [
        request(messages=called, response_format=form, n=2, logprobs=True, top_logprobs=1),
        request("/v1/completions", prompt="Hi", logit_bias=only, stop=["o n"], response_format={"type": "text"}),
        request("/v1/completions", prompt="Hi you", logit_bias=only, max_tokens=1, echo=True),
        request("/v1/completions", prompt="Hi you", logit_bias=only, max_tokens=1, echo=True, logprobs=0),
        request("/v1/completions", prompt="Hi", top_k=2, max_tokens=1, vllm_xargs={"return_kept_ids": 1}),
    ]
    records = answers(lines, "--model", "thinker")
    assert {(record["error"], record["response"]["status_code"]) for record in records} == {(None, 200)}
    chat, stopped, echoed, scored, _ = (record["response"]["body"] for record in records)

    openai = pytest.importorskip("openai.types")
    chat = openai.chat.ChatCompletion.model_validate(chat, strict=True)
    assert [(choice.message.content, choice.finish_reason) for choice in chat.choices] == [('"yes"', "stop")] * 2
    assert chat.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in chat.choices)

    stopped, echoed = (openai.Completion.model_validate(body, strict=True) for body in (stopped, echoed))
    choices = [(each.choices[0].text, each.choices[0].finish_reason) for each in (stopped, echoed)]
    assert choices == [(" n", "stop"), ("Hi you no", "length")]
    assert (echoed.usage.prompt_tokens, echoed.usage.completion_tokens, echoed.usage.total_tokens) == (2, 1, 3)
    logprobs = scored["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["Hi", " you", " no"], [0, 2, 6])
    assert logprobs["token_logprobs"] == records[3]["prompt_logprobs"] + records[3]["outputs"][0]["logprobs"]
    assert records[4]["outputs"][0]["kept_sets"][0]["count"] == 2
