"""Structured output with the real xgrammar."""

import json

import pytest

from tests.executor import models
from tests.executor.models import complete, make_executor
from trt_sampler import FinishReason
from trt_sampler.executor import CachedModel
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.speculative.drafters import DraftModel, PromptLookup

pytest.importorskip("xgrammar")
jsonschema = pytest.importorskip("jsonschema")
pytestmark = pytest.mark.model

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Zürich", "東京"]},
        "code": {"type": "string", "maxLength": 4},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 31}, "maxItems": 3},
    },
    "required": ["city", "code", "days"],
    "additionalProperties": False,
}
PROMPT = '{"city": "Paris", "code": "FR", "days": [1, 2]}\n'
SAMPLED = {"temperature": 1.0, "top_k": 100, "seed": 4}


@pytest.fixture(scope="module")
def executor():
    return make_executor(max_beam_width=2)


@pytest.fixture(scope="module")
def compiler(executor):
    return SchemaCompiler(executor.vocabulary)


def valid_texts(executor, compiler, **settings):
    constraint = compiler.constraint(SCHEMA, [models.tokenizer().eos_token_id])
    completions = complete(executor, PROMPT, constraints=[constraint], max_tokens=80, **settings)
    for completion in completions:
        assert completion.finish_reason is FinishReason.END_ID
        jsonschema.validate(json.loads(completion.text), SCHEMA)
    return [completion.text for completion in completions]


@pytest.mark.parametrize("settings", [{**SAMPLED, "n": 3}, {"use_beam_search": True, "n": 2}], ids=str)
def test_every_sample_and_beam_validates(executor, compiler, settings):
    assert len(valid_texts(executor, compiler, **settings)) == settings["n"]


@pytest.mark.parametrize(
    ("drafter", "rule"), [("lookup", "strict"), ("model", "strict"), ("model", "block"), ("model", "relaxed")]
)
def test_speculation_keeps_the_json_valid_and_strict_keeps_it_the_same(executor, compiler, drafter, rule, capfd):
    chosen = PromptLookup() if drafter == "lookup" else DraftModel(CachedModel(models.perturbed_model("cpu")))
    speculating = make_executor(drafter=chosen, acceptance=rule)
    capfd.readouterr()
    texts = valid_texts(speculating, compiler, **SAMPLED)
    assert speculating.draft_stats.accepted > 0
    assert capfd.readouterr().err == ""
    if rule == "strict":
        assert texts == valid_texts(executor, compiler, **SAMPLED)


@pytest.mark.parametrize(
    ("schema", "end_ids", "message"),
    [
        ({"type": "sting"}, [0], "cannot compile the JSON Schema: .*sting"),
        ([1], [0], "json_schema must be a JSON object"),
        ({}, [], "needs an end token"),
        ({}, [10**6], "outside the vocabulary"),
    ],
)
def test_bad_input_is_named(compiler, schema, end_ids, message):
    with pytest.raises(ValueError, match=message):
        compiler.constraint(schema, end_ids)
