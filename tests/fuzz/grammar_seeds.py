"""Requests for the grammar's fuzz target, which between them use every keyword."""

import json
from collections.abc import Iterator
from typing import Any

SCHEMAS: list[Any] = [
    {"type": ["string", "null"], "minLength": 2, "maxLength": 9, "pattern": "^(?!a)(ab|\\d)+$", "not": {"const": "11"}},
    {"anyOf": [{"type": "integer", "minimum": -5, "exclusiveMaximum": 70}, {"type": "number", "multipleOf": 0.5}]},
    {"type": "array", "prefixItems": [{"format": "uuid"}], "items": {"$ref": "#"}, "minItems": 0, "maxItems": 5},
    {"items": {"enum": [1, "a", [2], {"b": None}]}, "uniqueItems": True, "minItems": 2},
    {"patternProperties": {"^a": {"const": 1}}, "propertyNames": {"maxLength": 3}, "additionalProperties": {}},
    {"oneOf": [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"], "maxProperties": 2},
    {"if": {"required": ["a"]}, "then": {"minProperties": 1}, "else": False, "dependentRequired": {"a": ["b"]}},
    {"$id": "x", "allOf": [{"$ref": "x#/$defs/a~1"}, {"$ref": "#b"}], "$defs": {"a/": {}, "b": {"$anchor": "b"}}},
]


def grammar_seeds() -> Iterator[list[bytes]]:
    for i, schema in enumerate(SCHEMAS):
        tools = [{"name": "f", "strict": True, "parameters": {"properties": {"p": schema}}}, {"name": "g"}]
        calls = {"tools": tools, "form": ["xml", "json"][i % 2], "tool_choice": "required", "parallel": True}
        for request in {"schema": schema}, calls:
            yield [json.dumps(request).encode()]
    yield [b'{"choice": ["a", "ab"], "reasoning": "open", "budget": 2}']
    yield [b'{"object": true, "reasoning": "possible"}']
    yield [rb"(?<n>[^\s\u00e9-\u{1F600}]{2,40}|\p{Lu}\x41*?)(?=b)b.$"]
    yield [rb"id-\w{20,900}"]
