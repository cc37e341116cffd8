"""Talks to driver.c, and judges its outputs with the jsonschema package."""

import functools
import json
import re
import subprocess
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema

ROOT = Path(__file__).resolve().parents[2]
TOKENIZER = ROOT / "tests/fixtures/tiny-hybrid/tokenizer.json"


class Driver:
    def __init__(self, build: Path) -> None:
        command = [build / "tests/bin/grammar_driver", TOKENIZER]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, **request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0


def exact_multiple(validator: Any, divisor: float, value: Any, schema: Any) -> Any:
    """The package divides doubles, and so denies that 0.07 is a multiple of 0.01."""
    if validator.is_type(value, "number"):
        top, bottom = (Decimal(repr(number)).as_integer_ratio() for number in (value, divisor))
        if top[0] * bottom[1] % (top[1] * bottom[0]):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def ascii_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Any:
    r"""ECMA-262's \d and \w are ASCII, and Python's are not unless asked. Its \s is Python's and U+FEFF."""
    text = value.replace("\ufeff", " ") if isinstance(value, str) and r"\s" in pattern else value
    if isinstance(text, str) and not re.search(pattern, text, 0 if r"\s" in pattern else re.ASCII):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


@functools.cache
def corrected(base: Any) -> Any:
    return jsonschema.validators.extend(base, {"multipleOf": exact_multiple, "pattern": ascii_pattern})


def validator_for(schema: Any) -> Any:
    base = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return corrected(base)(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
