"""Schemas as Pydantic and Zod write them, each with values that it must accept; and a maker of random schemas."""

import datetime
import decimal
import enum
import ipaddress
import random
import uuid
from typing import Annotated, Any, Literal

from pydantic import AnyUrl, BaseModel, ConfigDict, Field


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"
    QUOTED = 'a "b"\n'


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    street: str = Field(min_length=1, max_length=20)
    code: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=130)
    height: float | None = Field(default=None, gt=0, lt=2.75)
    homes: list[Address] = Field(min_length=1, max_length=3)
    colours: set[Colour] = set()


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(multiple_of=3)


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    lives: int
    tricks: dict[Annotated[str, Field(pattern="^[a-z]+$")], bool] = {}


class Owner(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


class Record(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    day: datetime.date
    took: datetime.timedelta
    price: decimal.Decimal
    link: AnyUrl
    hosts: tuple[ipaddress.IPv4Address, ipaddress.IPv6Address]


class Bag(BaseModel):
    counts: dict[Colour, int]
    anything: Any
    pair: tuple[int, Literal[True, 25, None]]
    nothing: None = None


HOME = {"street": 'Rue "é" \\ 😀', "code": "12345-6789"}
PYDANTIC: dict[type[BaseModel], list[Any]] = {
    Person: [{"name": "", "age": 130, "height": 2.74, "homes": [HOME] * 3, "colours": ["grün", 'a "b"\n']}],
    Tree: [{"value": -1, "children": [{"value": 2**62, "children": [{"value": 0}]}, {"value": 3, "children": []}]}],
    Owner: [{"pets": [{"kind": "cat", "lives": 9}, {"kind": "wolf", "lives": 1, "tricks": {"sit": True}}]}],
    Record: [
        {
            "id": "123e4567-e89b-12d3-a456-426614174000",
            "at": "2024-02-29T23:59:59.5+05:30",
            "day": "2000-02-29",
            "took": "P1DT2H3M",
            "price": "12.50",
            "link": "https://user@example.com:8080/a/b%20c?q=1#top",
            "hosts": ["10.0.0.255", "2001:db8::1"],
        }
    ],
    Bag: [{"counts": {"red": 1}, "anything": [{"a": [1e-07, "\0"]}], "pair": [1, 25], "nothing": None}],
}


def closed(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SAFE = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
TEXT = {"type": "string"}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
ZOD = {
    "scalars": (
        DRAFT_7 | closed(n=SAFE, mail=TEXT | {"format": "email", "pattern": EMAIL}, note={"type": ["string", "null"]}),
        [{"n": 1 - 2**53, "mail": "a.b+c@mail.example.org", "note": None}],
    ),
    "affixes": (
        closed(s=TEXT | {"allOf": [{"pattern": "^id_.*"}, {"pattern": r".*\.$"}], "maxLength": 12}),
        [{"s": "id_."}, {"s": "id_12345678."}],
    ),
    "optional": (
        closed(a={"anyOf": [{"not": {}}, TEXT]}, b={"$ref": "#/properties/a"}, c={"const": {"x": [1]}}),
        [{"a": "", "b": "x", "c": {"x": [1]}}],
    ),
    "tuple": (
        DRAFT_7 | {"type": "array", "items": [TEXT, SAFE], "additionalItems": {"type": "boolean"}, "minItems": 2},
        [["", 1], ["a", 2, True, False]],
    ),
    "record": (
        {"type": "object", "propertyNames": TEXT | {"minLength": 2, "maxLength": 4}, "additionalProperties": SAFE},
        [{}, {"ab": 1, "世界世界": 2}],
    ),
    "lazy": (
        closed(name=TEXT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        [{"name": "a", "next": {"name": "b", "next": None}}],
    ),
    "intersection": (
        {"allOf": [{"type": "object", "properties": {key: SAFE}, "required": [key]} for key in "ab"]},
        [{"a": 1, "b": 2}],
    ),
    "union": (
        {"oneOf": [closed(op={"const": f"op{i}"}, argument=[SAFE, TEXT][i % 2]) for i in range(30)]},
        [{"op": "op28", "argument": 1}, {"op": "op29", "argument": "x"}],
    ),
    "catchall": (
        closed(a=SAFE) | {"additionalProperties": {"type": "number", "exclusiveMinimum": 0, "multipleOf": 0.25}},
        [{"a": -1, "ab": 0.75, "": 3}],
    ),
}

SCHEMAS = {model.__name__: (model.model_json_schema(), values) for model, values in PYDANTIC.items()} | ZOD

NAMES = ["a", "b", "ab", "c"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
VALUES = [None, True, False, 0, 1, 1.0, 2.5, -3, "", "a", "ab", "é", [], [1], {}, {"a": 1}]


def random_schema(rng: random.Random, depth: int) -> Any:
    def inner() -> Any:
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def several() -> list[Any]:
        return [inner() for _ in range(rng.randint(1, 3))]

    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: rng.sample(VALUES, 6),
        "pattern": lambda: rng.choice(["^a", "b$", "^(ab)*$", "^[a-c]{2,20}$", "é"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "required": lambda: rng.sample(NAMES, rng.randint(1, 2)),
        "minProperties": lambda: 1,
        "dependentRequired": lambda: {rng.choice(NAMES): [rng.choice(NAMES)]},
    }
    for name in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        makers[name] = lambda: rng.choice([-10, -0.5, 0, 1, 2.5, 100])
    for name in "minLength", "maxLength", "minItems", "maxItems", "maxProperties":
        makers[name] = lambda: rng.randint(0, 4)
    nested = dict.fromkeys(["items", "additionalProperties", "propertyNames", "not", "if", "then", "else"], inner)
    nested |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several)
    nested["properties"] = lambda: {name: inner() for name in rng.sample(NAMES, 2)}
    nested["patternProperties"] = lambda: {rng.choice(["^a", "b$"]): inner()}
    chosen = rng.sample(list(makers.items()), rng.randint(1, 4)) + rng.sample(list(nested.items()), 3 if depth else 0)
    return {name: make() for name, make in chosen}
