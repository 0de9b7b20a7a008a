"""A JSON object as its top-level fields, so that one can change while the others keep their bytes."""

import codecs
import itertools

import msgspec
from msgspec import Raw

Fields = dict[str, Raw]

MAX_FIELDS = 1024
MAX_NAME_CHARACTERS = 1024


class _Name:
    """msgspec calls a hook for each key of a type that it does not know, and the hook can stop it."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_fields(body: bytes | bytearray) -> Fields | None:
    """None unless it is a JSON object within the limits. Millions of keys would stall the loop."""
    count = itertools.count(1)

    def take_name(_: type, text: str) -> _Name:
        if next(count) > MAX_FIELDS or len(text) > MAX_NAME_CHARACTERS:
            raise ValueError
        return _Name(text)

    document = memoryview(body)[3:] if body.startswith(codecs.BOM_UTF8) else body
    try:
        fields = msgspec.json.decode(document, type=dict[_Name, Raw], dec_hook=take_name)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return {name.text: value for name, value in fields.items()}
