"""A JSON Schema apart from any grammar: OpenAI's wrappers around it, its misspelt keywords, and validation."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.extras import import_extra

_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema"}

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
)
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = (
    *_HOLD_SCHEMAS,
    *_HOLD_SCHEMAS_BY_NAME,
    *("type", "enum", "const", "$ref", "required", "pattern", "format", "multipleOf", "additionalItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
_LOWERED = {keyword.lower(): keyword for keyword in _KEYWORDS}


def unwrap(schema: Any) -> Any:
    """The schema in OpenAI's `response_format`, or in the named object inside that. Anything else is returned."""
    if not isinstance(schema, Mapping):
        return schema
    kind = schema.get("type", "json_schema")
    if kind == "json_object":
        return {"type": "object"}
    if kind == "json_schema" and "json_schema" in schema:
        return unwrap(schema["json_schema"])
    return (
        schema["schema"] if kind == "json_schema" and "schema" in schema and schema.keys() <= _WRAPPER_KEYS else schema
    )


def check_spelling(schema: Any) -> None:
    """Unknown keywords are legal, and ignored. So only one that is nearly a missing keyword raises a ValueError."""
    for node in _subschemas(schema):
        for key in map(str, node):
            if key in _KEYWORDS or key.startswith("x-"):
                continue
            for close in difflib.get_close_matches(key.lower(), _LOWERED, n=1, cutoff=0.85):
                if _LOWERED[close] not in node:
                    raise ValueError(
                        f"the JSON Schema has no keyword {checks.shown(key)}: did you mean {_LOWERED[close]!r}?"
                    )


class Validator:
    """Applies every keyword, where a grammar enforces only some. Raises ValueError for a schema that is not valid."""

    def __init__(self, schema: Mapping[str, Any] | bool) -> None:
        jsonschema = import_extra("jsonschema", extra="xgrammar")
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"the JSON Schema is not valid: {_described(error)}") from None
        local = import_extra("referencing", extra="xgrammar").Registry()  # the default would fetch a $ref's URL
        self._validator = kind(schema, registry=local, format_checker=kind.FORMAT_CHECKER)

    def fault(self, text: str) -> str | None:
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except Exception as failure:  # the text is not JSON, a $ref leads nowhere, or a pattern is not Python's
            return checks.one_line(f"{type(failure).__name__}: {failure}")
        return None if error is None else _described(error)


def _described(error: Any) -> str:
    """The keyword comes first, since the message may quote a long value."""
    return checks.one_line(f"{error.validator!r} fails at {error.json_path}: {error.message}")


def _subschemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    unseen = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, Mapping):
            yield node
            unseen += (node.get(key) for key in _HOLD_SCHEMAS)
            for key in _HOLD_SCHEMAS_BY_NAME:
                if isinstance(named := node.get(key), Mapping):
                    unseen += named.values()
