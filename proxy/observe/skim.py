"""Makes a large request quick to decode, since no other stream moves meanwhile."""

_WINDOW_BYTES = 16 * 1024
_SAMPLE_BYTES = 128
_UNTOUCHED_BYTES = 1024 * 1024
_MAX_KEPT_BYTES = 24 * 1024 * 1024
_MAX_VALUES = 2_000_000
_NOT_IN_BASE64 = b', "'


def skim(body: bytes | bytearray) -> bytes | bytearray | None:
    """Returns `body` itself, a copy less the middle of its base64 strings, or None if too much is left."""
    if len(body) <= _UNTOUCHED_BYTES:
        return body
    starts = range(0, len(body), _WINDOW_BYTES)
    kept: list[int] = []
    values = 0
    in_blob = False
    for start in starts:
        end = start + _WINDOW_BYTES
        was_in_blob = in_blob
        in_blob = all(body.find(byte, start, end) < 0 for byte in _NOT_IN_BASE64)
        # The first window of a run stays, so that the string keeps its start. No cut may split an escape.
        if in_blob and was_in_blob and _is_plain(body, start) and _is_plain(body, end) and end < len(body):
            continue
        kept.append(start)
        values += body.count(b",", start, start + _SAMPLE_BYTES) * (_WINDOW_BYTES // _SAMPLE_BYTES)
        if values > _MAX_VALUES or len(kept) * _WINDOW_BYTES > _MAX_KEPT_BYTES:
            return None
    if len(kept) == len(starts):
        return body
    view = memoryview(body)
    return b"".join(view[start : start + _WINDOW_BYTES] for start in kept)


def _is_plain(body: bytes | bytearray, at: int) -> bool:
    """Twelve bytes hold the longest escape, a surrogate pair."""
    return body.find(b"\\", at - 12, at) < 0
