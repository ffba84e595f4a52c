"""`from_openai` against the request types of the `openai` package."""

import pytest

from trt_sampler import SamplingParams
from trt_sampler.integrations.params import from_openai

pytest.importorskip("openai")

from openai.types import chat, completion_create_params

BODIES = (
    chat.completion_create_params.CompletionCreateParamsStreaming,
    completion_create_params.CompletionCreateParamsStreaming,
)
FIELDS = sorted({name for body in BODIES for name in body.__annotations__})
FUNCTION = {"name": "f"}
HONOURED = {
    "best_of": ({"best_of": 3}, {"best_of": 3}),
    "echo": ({"echo": True, "logprobs": 2}, {"logprobs": 2, "prompt_logprobs": 2}),
    "frequency_penalty": ({"frequency_penalty": -2.0}, {"frequency_penalty": -2}),
    "logit_bias": ({"logit_bias": {"0": 100}}, {"logit_bias": {0: 100}}),
    "logprobs": ({"logprobs": 0}, {"logprobs": 0}),
    "max_completion_tokens": ({"max_completion_tokens": 5}, {"max_tokens": 5}),
    "max_tokens": ({"max_tokens": 5}, {"max_tokens": 5}),
    "n": ({"n": 2}, {"n": 2}),
    "presence_penalty": ({"presence_penalty": 2.0}, {"presence_penalty": 2}),
    "prompt": ({"prompt": [[1, 2]]}, {"max_tokens": 16}),
    "seed": ({"seed": -(2**63)}, {"seed": -(2**63)}),
    "temperature": ({"temperature": 2.0}, {"temperature": 2}),
    "top_logprobs": ({"logprobs": True, "top_logprobs": 20}, {"logprobs": 20}),
    "top_p": ({"top_p": 0.0}, {"top_p": 0}),
}


def allowed_tools(mode):
    return chat.ChatCompletionAllowedToolChoiceParam(type="allowed_tools", allowed_tools={"mode": mode, "tools": []})


REFUSED = {  # values that pass, and values that do not
    "function_call": (["none", "auto"], [FUNCTION]),
    "response_format": ([{"type": "text"}], [{"type": "json_object"}, {"type": "json_schema", "json_schema": {}}]),
    "stop": ([[]], ["\n", ["\n"]]),
    "tool_choice": (
        ["none", "auto", allowed_tools("auto")],
        ["required", allowed_tools("required"), {"type": "function", "function": FUNCTION}],
    ),
}


def test_the_fields_named_here_are_openais():
    assert {*HONOURED, *REFUSED} <= set(FIELDS)


def test_null_is_unset_in_every_field():
    assert from_openai(dict.fromkeys(FIELDS)) == SamplingParams(temperature=1)


@pytest.mark.parametrize("name", HONOURED)
def test_a_sampling_field_is_honoured(name):
    body, expected = HONOURED[name]
    assert from_openai(body) == SamplingParams(**{"temperature": 1, **expected})


@pytest.mark.parametrize("name", REFUSED)
def test_a_constraint_is_refused_only_when_it_constrains(name):
    harmless, constraining = REFUSED[name]
    assert [from_openai({name: value}) for value in harmless] == [from_openai({})] * len(harmless)
    for value in constraining:
        with pytest.raises(ValueError, match=f"support {name}="):
            from_openai({name: value})


@pytest.mark.parametrize("name", [name for name in FIELDS if name not in {*HONOURED, *REFUSED}])
def test_every_other_field_passes(name):
    assert from_openai({name: "anything"}) == from_openai({})
