"""Holds JSON against the `type`, `required` and `enum` of a client's schema.

It reports only what is certain, so any part of a schema that is not followed admits every value. The
validators on PyPI are not used because they cannot be made to stop, and they fetch remote references.
"""

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any
from urllib.parse import unquote

import msgspec

from proxy.observe.findings import Findings

MAX_DEPTH = 64
MAX_STEPS = 10_000
"""For all of one answer. A step is one value against one part of a schema, or work that takes as long."""
_BYTES_PER_STEP = 256
_MEMBERS_PER_STEP = 16
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


class _OutOfStepsError(Exception):
    pass


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _has_type(value: object, name: object) -> bool:
    if name == "integer" and isinstance(value, float):
        return value.is_integer()
    # People also write `str`, `dict` and `any`.
    return not isinstance(name, str) or name not in _TYPES or type(value) in _TYPES[name]


def _is_among(value: object, members: list[Any]) -> bool:
    if isinstance(value, list | dict):
        return type(value) in map(type, members)  # comparing their contents could take any time
    if value in (0, 1):
        # To Python, true is 1.
        return any(member == value and (type(member) is bool) == (type(value) is bool) for member in members)
    return value in members


def _parts(value: object, schema: dict[str, Any]) -> Iterator[tuple[object, object]]:
    """Each of the value's own values, with the schema for it."""
    if isinstance(value, dict):
        named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        yield from ((part, named.get(key, others)) for key, part in value.items())
    elif isinstance(value, list):
        items = schema.get("items")
        # Before the draft of 2020, a tuple was written as a list under `items`.
        first = _listed(schema.get("prefixItems", items))
        yield from zip(value, first, strict=False)
        if isinstance(items, dict):
            yield from zip(islice(value, len(first), None), repeat(items))


def _resolve(reference: str, root: object) -> object:
    start, *path = reference.split("/")
    target = root if start == "#" else None
    for step in path:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


class Checker:
    """Checks the JSON of one answer, until its steps are spent."""

    __slots__ = ("_findings", "_steps_left")

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._steps_left = MAX_STEPS

    def broken_keyword(self, text: bytes, schema: bytes) -> str | None:
        try:
            self._spend((len(text) + len(schema)) // _BYTES_PER_STEP)
            root = msgspec.json.decode(schema)
            return self._check(msgspec.json.decode(text), root, root, 0)
        except _OutOfStepsError:
            self._findings.skipped_text = True
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
        return None

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _OutOfStepsError

    def _check(self, value: object, schema: object, root: object, depth: int) -> str | None:
        self._spend(1)
        # `nullable` is OpenAPI's word.
        if not isinstance(schema, dict) or depth > MAX_DEPTH or (value is None and schema.get("nullable")):
            return None
        if keyword := self._check_own(value, schema):
            return keyword
        if "$id" in schema:
            root = schema  # the references inside it are its own
        for part, its_schema in self._demands(value, schema, root):
            if keyword := self._check(part, its_schema, root, depth + 1):
                return keyword
        for union in ("anyOf", "oneOf"):
            for branch in _listed(schema.get(union)):
                if not (keyword := self._check(value, branch, root, depth + 1)):
                    break
            if keyword:
                return keyword
        return None

    def _check_own(self, value: object, schema: dict[str, Any]) -> str | None:
        types = _listed(schema.get("type")) or [schema.get("type")]
        required, members = _listed(schema.get("required")), _listed(schema.get("enum"))
        self._spend(len(types) // 4 + (len(required) + len(members)) // _MEMBERS_PER_STEP)
        if not any(_has_type(value, name) for name in types):
            return "type"
        if isinstance(value, dict) and any(isinstance(key, str) and key not in value for key in required):
            return "required"
        # OpenAI's guide makes an enum optional by its type alone.
        if members and not _is_among(value, members) and not (value is None and "null" in types):
            return "enum"
        return None

    def _demands(
        self, value: object, schema: dict[str, Any], root: object
    ) -> Iterator[tuple[object, object]]:
        """The further pairs of a value and a schema, all of which must fit."""
        if isinstance(reference := schema.get("$ref"), str):
            self._spend(len(reference) // 8)
            yield value, _resolve(reference, root)
        yield from zip(repeat(value), _listed(schema.get("allOf")))
        yield from _parts(value, schema)
