"""JSON Schemas as people hand them over: inside OpenAI's wrappers, or with a misspelt keyword."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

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
                    raise ValueError(f"the JSON Schema has no keyword {key!r}: did you mean {_LOWERED[close]!r}?")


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
