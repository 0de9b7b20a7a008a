"""Schemas as clients write them, and as nobody should."""

import enum
import json
from typing import Literal

import pytest
from pydantic import BaseModel

from proxy.observe.findings import Findings
from proxy.observe.schemas import Checker
from tests.observe.answers import call, calling, dumps, names, typed
from tests.observe.output_cases import PORT, tools
from tests.observe.test_hostile import spoiled


class Tide(enum.StrEnum):
    HIGH = "high"
    LOW = "low"


class Leg(BaseModel):
    tide: Tide
    crew: int | None = None
    at: tuple[float, str] = (0, "")
    costs: dict[str, list[int]] = {}
    then: "Leg | Rest | None" = None


class Rest(BaseModel):
    kind: Literal["rest"]


LEG = Leg.model_json_schema()
STRING = typed("string")
ROWS = [
    (
        LEG,
        {"tide": "low", "crew": None, "at": [1, "a"], "costs": {"a": [1.0]}, "then": {"kind": "rest"}},
        None,
    ),
    (LEG, {"tide": "low", "then": {"tide": "high", "then": None, "unknown": 1}}, None),
    (LEG, {}, "required"),
    (LEG, {"tide": "slack"}, "enum"),
    (LEG, {"tide": "low", "crew": "2"}, "type"),
    (LEG, {"tide": "low", "crew": 2.5}, "type"),
    (LEG, {"tide": "low", "crew": True}, "type"),
    (LEG, {"tide": "low", "at": ["a", 1]}, "type"),
    (LEG, {"tide": "low", "costs": {"a": [1, None]}}, "type"),
    (LEG, {"tide": "low", "then": {"tide": "high", "then": {}}}, "type"),
    ({"type": ["string", "null"]}, None, None),
    ({"type": ["string", "null"]}, 1, "type"),
    ({"type": ["string", "null"], "enum": ["F", "C"]}, None, None),
    (STRING | {"nullable": True}, None, None),
    (typed("integer"), 10**30, None),
    (typed("str"), 1, None),
    ({"enum": [1, "a"]}, 1.0, None),
    ({"enum": [1, "a"]}, True, "enum"),
    ({"enum": [False]}, 0, "enum"),
    ({"enum": [[1], "a"]}, [1], None),
    ({"enum": ["a"]}, ["a"], "enum"),
    ({"required": ["a"]}, "text", None),
    (
        {"properties": {"a": True, "b": False, "c": {}}, "additionalProperties": False},
        dict.fromkeys("abcd"),
        None,
    ),
    (
        {"properties": {"type": STRING, "required": STRING, "$id": STRING}},
        {"type": "a", "required": "b"},
        None,
    ),
    ({"patternProperties": {"^n": {}}, "additionalProperties": STRING}, {"n": 1}, None),
    (STRING | {"pattern": "^a", "maxLength": 1, "const": "a"}, "bb", None),
    ({"items": [STRING, {}]}, ["a", 1, 1], None),
    ({"items": [STRING]}, [1], "type"),
    ({"prefixItems": [{}], "items": STRING}, [1, "a"], None),
    ({"prefixItems": [{}], "items": STRING}, [1, 1], "type"),
    ({"allOf": [{}, {"required": ["a"]}]}, {}, "required"),
    ({"oneOf": [STRING, STRING]}, "a", None),
    ({"oneOf": [STRING, typed("null")]}, 1, "type"),
    ({"anyOf": [{"not": {}}, STRING]}, 1, None),
    ({"anyOf": [STRING], "oneOf": []}, 1, "type"),
    # zod refers to the first place where it met a type.
    ({"prefixItems": [STRING, {"$ref": "#/prefixItems/0"}]}, ["a", 1], "type"),
    ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": STRING}}, 1, "type"),
    ({"items": {"$id": "other", "$ref": "#/$defs/a"}, "$defs": {"a": STRING}}, [1], None),
    *(({"$ref": there, "a": STRING}, 1, None) for there in ("other.json#/a", "#/b", "#a", "#/a/type/0")),
    ({"$ref": "#"}, 1, None),
    ({"anyOf": [{"$ref": "#"}] * 9}, 1, None),
]


def broken(schema, value):
    findings = Findings()
    return Checker(findings).broken_keyword(dumps(value), dumps(schema)), findings.skipped_text


@pytest.mark.parametrize(("schema", "value", "keyword"), ROWS)
def test_only_a_certain_break_of_type_required_or_enum_is_found(schema, value, keyword):
    assert broken(schema, value) == (keyword, False)


DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)} | {"30": STRING}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [{"$ref": "#"}] * 2}, 1),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, 1),
        ({"items": {"enum": [*range(30_000)]}}, [29_999] * 9000 + [-1]),
        ({"items": {"$ref": "#" + "/" * 200_000}}, [1] * 9000),
        ({"items": {"items": STRING}}, [[]] * 200_000 + [1]),
    ],
    ids=["cycle", "doubling", "long enum", "long reference", "many values"],
)
def test_endless_work_is_given_up_without_a_finding(schema, value):
    assert broken(schema, value) == (None, True)


def test_all_the_calls_of_an_answer_share_one_bound():
    good = [call('{"port": "Brest"}', str(number), index=number) for number in range(30)]
    large = tools(schema=PORT | {"title": "x" * 200_000})[0]
    assert names(calling(good[0], call(index=1), **large).judge()) == {"schema_mismatch"}
    verdict = calling(*good, call(index=30), **large).judge()
    assert (verdict.findings, verdict.read_whole) == ([], False)


def test_a_wrong_type_anywhere_in_a_schema_is_survived():
    results = {
        Checker(Findings()).broken_keyword(dumps(value), json.dumps(bad).encode())
        for schema, value, _ in [ROWS[0], *ROWS[10:-2]]
        for bad in spoiled(schema)
    }
    assert results == {None, "type", "required", "enum"}
