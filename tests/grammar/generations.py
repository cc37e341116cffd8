"""Asks a server for answers and strict calls under the example schemas, and validates each that finishes."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from example_schemas import SCHEMAS
from grammar_driver import validator_for
from rig import HELLO, Ballast

# A model with random weights closes a string only if it is leant on. It never spells "</parameter>" by chance, so the
# calls use the schemas that have no string parameter of any length.
CALLABLE = {"Tree", "Owner", "affixes", "intersection", "catchall"}
LEAN = {'"': 5.5, "}": 3.0, "]": 3.0, ",": 2.0, "\n": 2.0, "@": 4.0, ".": 3.0}


def generate_one(server: Ballast, seed: int, bias: dict[str, float]) -> str:
    name, (schema, _) = list(SCHEMAS.items())[seed % len(SCHEMAS)]
    request: dict[str, Any] = {"seed": seed, "temperature": 1.5, "top_k": 0, "top_p": 1, "logit_bias": bias}
    request |= {"enable_thinking": seed % 3 == 1, "thinking_token_budget": 4, "max_tokens": 600}
    as_call = name in CALLABLE and seed // len(SCHEMAS) % 2 == 0
    if as_call:
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        request |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    else:
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    [choice] = server.post("/v1/chat/completions", messages=HELLO, **request)["choices"]
    if choice["finish_reason"] == "length":
        return "cut short"
    text = choice["message"]["tool_calls"][0]["function"]["arguments"] if as_call else choice["message"]["content"]
    assert validator_for(schema).is_valid(json.loads(text)), (seed, text)
    return "valid"


def generate(server: Ballast, n: int) -> Counter[str]:
    bias = {str(server.tokenize(text)[-1]): weight for text, weight in LEAN.items()}
    with ThreadPoolExecutor(8) as pool:
        return Counter(pool.map(lambda seed: generate_one(server, seed, bias), range(n)))
