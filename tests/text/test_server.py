"""The server in docs/examples/server.py, as its clients see it."""

import json
from collections import deque
from types import SimpleNamespace

import pytest

from tests.project.manual import EXAMPLES
from tests.support import DEFAULT_MODEL, MODEL

pytestmark = pytest.mark.model
pytest.importorskip("xgrammar")
Chunk = pytest.importorskip("openai.types.chat").ChatCompletionChunk

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "seed": 4, "max_tokens": 8}
SAMPLES = {**HELLO, "n": 3, "logprobs": True, "top_logprobs": 2}
COLOUR = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red", "green"]}}}


@pytest.fixture(scope="module")
def server():
    names = {"__name__": "server"}
    exec(EXAMPLES["docs/examples/server.py"].replace(f'"{DEFAULT_MODEL}"', repr(MODEL)), names)
    return SimpleNamespace(**names)


def answers(server, *bodies):
    """For each body, the choices that its chunks held, by index."""
    chats = {server.Chat(body): {} for body in bodies}
    for chat, chunk in server.serve(deque(chats)):
        if "error" in chunk:
            chats[chat] = chunk["error"]["message"]
            continue
        (choice,) = Chunk.model_validate_json(json.dumps(chunk, allow_nan=False), strict=True).choices
        chats[chat].setdefault(choice.index, []).append(choice)
    assert server.sampler.num_free_slots == 4
    return list(chats.values())


def text(choices):
    return "".join(choice.delta.content for choice in choices)


def test_a_stop_string_cuts_each_sample_of_the_same_answer(server):
    (free,) = answers(server, SAMPLES)
    stop = text(free[1])[5:9]
    (stopped,) = answers(server, {**SAMPLES, "stop": stop})
    assert len(stopped[1]) < len(free[1])
    for index, choices in stopped.items():
        assert text(choices) == text(free[index]).partition(stop)[0]
        reason = "stop" if stop in text(free[index]) else free[index][-1].finish_reason
        assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [reason]
        assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
        assert [choice.logprobs for choice in choices] == [choice.logprobs for choice in free[index][: len(choices)]]
        assert {len(token.top_logprobs) for choice in choices for token in choice.logprobs.content} == {2}


def test_a_loop_is_reported_as_an_answer_that_was_cut(server):
    loops = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}, "logit_bias": {"15": 100}}
    (looped,) = answers(server, HELLO | loops)
    assert (text(looped[0]), looped[0][-1].finish_reason) == ("...", "length")


def test_a_chat_gets_in_a_changing_batch_what_it_gets_alone_and_a_refused_one_harms_none(server):
    bodies = [
        {**HELLO, "response_format": COLOUR, "n": 2},
        {**HELLO, "messages": [{"role": "user", "content": "long " * 300}]},
        {**HELLO, "stop": ["e"], "min_tokens": 3},
        {**HELLO, "n": 2, "top_k": 20, "max_tokens": 3},
    ]
    together = answers(server, *bodies)
    assert together == [answers(server, body)[0] for body in bodies]
    assert {json.loads(text(choices)) for choices in together[0].values()} <= {"red", "green"}
    assert "max_seq_len=256" in together[1]
    assert len(together[2][0]) > 3


def test_an_answer_that_breaks_its_schema_ends_with_an_error(server):
    form = {"type": "json_schema", "json_schema": {"name": "no", "schema": {"const": 1, "not": {"const": 1}}}}
    (error,) = answers(server, HELLO | {"response_format": form})
    assert "the answer does not follow the schema" in error


def test_the_end_token_of_the_generation_config_ends_a_chat(server, monkeypatch):
    monkeypatch.setattr(server.model.generation_config, "eos_token_id", 15)
    (ended,) = answers(server, HELLO | {"logit_bias": {"15": 100}})
    assert [choice.finish_reason for choice in ended[0]] == ["stop"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 5}, "up to 4 samples"),
        ({"messages": None}, "messages must be"),
        ({"response_format": 3}, "JSON object"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not support tools"),
        ({"prompt_logprobs": 1}, "no prompt_logprobs"),
        ({"response_format": COLOUR, "vllm_xargs": {"forced_token_ids": [15]}}, "forced_token_ids are not"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, message):
    with pytest.raises(ValueError, match=message):
        server.Chat(HELLO | fields)
