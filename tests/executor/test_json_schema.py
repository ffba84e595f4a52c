"""Structured output with the real xgrammar."""

import json
import random

import numpy as np
import pytest

from tests.executor import models
from tests.executor.models import complete, make_executor
from trt_sampler import FinishReason
from trt_sampler.executor import CachedModel
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.speculative.drafters import DraftModel, PromptLookup

xgrammar = pytest.importorskip("xgrammar")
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
        ({"typ": "object"}, [0], "no keyword 'typ': did you mean 'type'"),
        ({"properties": {"a": {"anyOf": [{"type": "string", "maxlength": 3}]}}}, [0], "did you mean 'maxLength'"),
        ({"city": "string"}, [0], "constrains nothing"),
        ({"minimum": 3}, [0], "constrains nothing"),
        ({"name": "f", "parameters": {"type": "object"}}, [0], "constrains nothing"),
        ({"type": "array", "uniqueItems": "yes"}, [0], r"is not valid: 'type' fails at \$.uniqueItems"),
        ([1], [0], "json_schema must be a JSON object"),
        ({}, [], "needs an end token"),
        ({}, 2, "end_ids must be a list"),
        ({}, [10**6], "outside the vocabulary"),
    ],
)
def test_bad_input_is_named(compiler, schema, end_ids, message):
    with pytest.raises(ValueError, match=message):
        compiler.constraint(schema, end_ids)


def test_an_executor_gives_an_error_for_an_answer_that_only_the_grammar_allows(executor, compiler):
    generation = executor.submit("Hi", constraints=[compiler.constraint({"const": 1, "not": {"const": 1}}, [0])])
    assert generation.error is None
    executor.finish()
    assert (generation.text, "'not' fails" in generation.error) == ("1", True)


def follows(compiler, schema, text):
    return compiler.constraint(schema, [0]).follow(models.tokenizer().encode(text))


NAMED = {"name": "answer", "strict": True, "schema": {"type": "object"}}


@pytest.mark.parametrize(
    "wrapped",
    [NAMED, {"type": "json_schema", "json_schema": NAMED}, {"type": "json_schema", **NAMED}, {"type": "json_object"}],
    ids=["named", "response_format", "flat", "json_object"],
)
def test_openais_wrappers_give_the_schema_inside(compiler, wrapped):
    assert (follows(compiler, wrapped, "{}"), follows(compiler, wrapped, "12")) == (True, False)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        True,
        {"type": "object", "properties": {"typ": {"const": {"typ": 1}}, "schema": {}}, "x-enum": 1, "example": 2},
        {"type": "object", "types": "a note", "nullable": False, "propertyOrdering": []},
    ],
    ids=["empty", "true", "names and values", "keywords of its own"],
)
def test_any_json_on_purpose_and_unknown_keywords_are_accepted(compiler, schema):
    assert follows(compiler, schema, "{}")


def mask(constraint, output_ids):
    row = np.full(1572, -1, np.int32)
    constraint.restrict(output_ids, row)
    return row.tolist()


def test_samples_do_not_make_the_grammar_read_each_others_output_again(compiler, mocker):
    constraint = compiler.constraint({"type": "array"}, [0])
    outputs = [models.tokenizer().encode("[" + f"{digit}, " * 50) for digit in range(3)]
    accept = mocker.spy(xgrammar.GrammarMatcher, "accept_token")
    assert all(constraint.follow(output[:length]) for length in range(100) for output in outputs)
    assert accept.call_count <= 300


def test_forks_and_rollbacks_in_any_order_give_the_masks_of_a_new_matcher(compiler):
    schema, rng = {"type": "array"}, random.Random(0)
    tokens = [0, *models.tokenizer().convert_tokens_to_ids(["[", "[", "]", "1", '"'])]
    constraint, outputs = compiler.constraint(schema, [0]), [[]]
    for _ in range(200):
        parent = rng.choice(outputs[-6:])
        output = parent[: len(parent) - rng.choice([0, 0, 1, 2])] + rng.choices(tokens, k=rng.randint(0, 2))
        assert mask(constraint, output) == mask(compiler.constraint(schema, [0]), output)
        if constraint.follow(output):
            outputs.append(output)
