"""Weighs a message before it is decoded: two bytes of an empty tensor become about a hundred in memory."""

from typing import Any

from google.protobuf.message import DecodeError

MAX_STRUCTURE_BYTES = 1024 * 1024
_MAX_FIELDS = 4096
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError


def has_too_much_structure(data: bytes, descriptor: Any) -> bool:
    """Structure is all but the contents of string and bytes fields, which decode to their own size."""
    structure_bytes, fields = len(data), 0
    unread = [(memoryview(data), descriptor)]
    while unread and structure_bytes > MAX_STRUCTURE_BYTES:
        message, kind = unread.pop()
        at = 0
        while at < len(message):
            if (fields := fields + 1) > _MAX_FIELDS:
                return True
            tag, at = _varint(message, at)
            if tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
                continue
            if tag & 7 not in (_VARINT, _SIZED):
                raise DecodeError
            size, at = _varint(message, at)
            if tag & 7 == _VARINT:
                continue
            value, at = message[at : at + size], at + size
            field = kind.fields_by_number.get(tag >> 3) if tag < 2**32 else None
            if field and field.message_type:
                unread.append((value, field.message_type))
            elif field and field.type in (field.TYPE_STRING, field.TYPE_BYTES):
                structure_bytes -= len(value)
    return structure_bytes > MAX_STRUCTURE_BYTES
