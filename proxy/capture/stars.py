"""Writes stars over the secrets in a capture's bodies: one for each byte, so that lengths and offsets hold.

No JSON parser would do, since what gets captured is often cut or broken. This blocks, so only the writer's
thread runs it.
"""

import re
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proxy.capture.recording import TooLargeError
from proxy.runtime.secret_names import is_secret

MAX_CPU_S = 10
# A search or a copy holds the interpreter's lock, so the event loop gets it back between two windows.
_WINDOW_BYTES = 32 * 1024
_TURN_S = 0.0005
_MAX_STRINGS_DEEP, _MAX_BRACKETS_DEEP = 3, 64
_MAX_TEXTS = 16384
_MAX_CHOICES, _MAX_CHOICE_BYTES = 16384, 256
_DATA_BYTES = 64

_MARK = re.compile(rb"""[{}\[\]"']""")
# Single quotes too: models write them by mistake, and an error may quote a request as Python prints it.
_NAME = re.compile(rb"""(["'])([^"'\\]{1,128}+)\1\s{0,256}+:\s{0,256}+""")
_STRING = {quote: re.compile(rb"(?:[^%c\\]++|\\.)*+" % quote, re.DOTALL) for quote in b"\"'"}
_VALID_STRING = re.compile(rb'(?:[^\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_AFTER_STRING = re.compile(rb"\s{0,256}+(?:[,:\]}]|\Z)")
_ESCAPE = re.compile(rb"\\(?:u([0-9a-fA-F]{4})|(.?))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"": b"\\"}
_DIGITS = re.compile(rb"\d*+")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+")

Kind = Literal["plain", "secret", "schema", "enum", "logprobs", "delta"]
_KIND_BY_NAME: dict[str, Kind] = {
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), "schema"),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "completion_probabilities"), "logprobs"),
    **dict.fromkeys(("delta", "choices"), "delta"),
    "enum": "enum",
}
# In a body, the first is one half of a pair, and the others must go back to the model as they came.
_NO_SECRETS = ("key", "keys", "signature", "thought_signature")
_PIECES = (
    "arguments",
    "partial_json",
    "input",
    "content",
    "text",
    "reasoning",
    "reasoning_content",
    "thinking",
)


@dataclass(slots=True)
class _Bracket:
    """An object or a list that has been opened."""

    kind: Kind = "plain"
    index: bytes = b"0"
    """Which choice, call or block of an answer it is."""

    def hides(self, name: str) -> bool:
        is_named = self.kind != "logprobs" and name not in _NO_SECRETS and is_secret(name)
        return is_named or self.kind == "secret"

    def open(self, name: str) -> "_Bracket":
        if self.kind != "schema" and self.hides(name):
            return _Bracket("secret")
        return _Bracket(_KIND_BY_NAME.get(name, self.kind))


_Piece = tuple[str, tuple[_Bracket, ...], int, int]


class Stars:
    """For one capture, whose request must come first. Raises TooLargeError after MAX_CPU_S of work."""

    def __init__(self, credentials: Sequence[bytes]) -> None:
        self._credentials = credentials
        self._choices: set[bytes] = set()
        """What the schemas' enums list. Those are no secrets, and stars would break the schema."""
        self._hidden = 0
        self._pause_at = 0.0
        self._give_up_at: float | None = None

    def over(
        self, body: bytes | memoryview, *, is_stream: bool = False, is_compressed: bool = False
    ) -> bytearray:
        text = bytearray()
        for start, end in self._windows(0, len(body)):
            text += body[start:end]
        if is_compressed:
            self._fill(text, 0, len(text))  # any of it may be a secret
        elif is_stream or text.startswith((b"data:", b"event:")):
            self._hide_in_events(text)
        else:
            self._hide_in_json(text, 0, len(text))
        for credential in self._credentials:
            self._hide_word(text, credential)
        return text

    def _hide_in_events(self, text: bytearray) -> None:
        """A text or a call's arguments come in pieces, which are read as one and starred where they stand."""
        texts = defaultdict[tuple[str | bytes, ...], "array[int]"](lambda: array("I"))
        start = 0
        while start < len(text):
            end = text.find(b"\n", start) + 1 or len(text)
            pieces: list[_Piece] = []
            line_break = 2 if text.endswith(b"\r\n", start, end) else text.endswith(b"\n", start, end)
            self._hide_in_json(text, start, end - line_break, pieces=pieces)
            # Only now, since an index can follow its piece.
            for name, brackets, *span in pieces:
                texts[name, *(bracket.index for bracket in brackets)].extend(span)
            if len(texts) > _MAX_TEXTS:
                raise TooLargeError
            start = end
        for spans in texts.values():
            self._hide_in_string(text, spans, 0)

    def _hide_in_json(
        self, text: bytearray, at: int, end: int, depth: int = 0, pieces: list[_Piece] | None = None
    ) -> None:
        outside, brackets, name, value_at = _Bracket(), deque[_Bracket](maxlen=_MAX_BRACKETS_DEEP), "", -1
        while (at := self._next_mark(text, at, end)) < end:
            inside, mark = brackets[-1] if brackets else outside, text[at]
            name = name if at == value_at else ""
            if mark in b"{[":
                brackets.append(inside.open(name))
            elif mark in b"}]" and brackets:
                brackets.pop()
            elif named := _NAME.match(text, at, end):
                name, value_at = named[2].decode("latin-1"), named.end()
                self._read_number(text, value_at, end, name, inside)
                at = value_at - 1
            elif mark in b'"' or (mark in b"'" and (name or inside.kind == "secret")):
                start, at = at + 1, self._end_of(_STRING[mark], text, at + 1, end)
                if pieces is not None and (name == "delta" or (inside.kind == "delta" and name in _PIECES)):
                    pieces.append((name, tuple(brackets), start, at))
                    if len(pieces) > _MAX_TEXTS:
                        raise TooLargeError
                else:
                    self._read_string(text, start, at, name, inside, depth)
                if at < end and not _AFTER_STRING.match(text, at + 1, end):
                    value_at = at  # a quote too many or too few, so this one may open a name or go on
                    continue
            at += 1

    def _read_number(self, text: bytearray, start: int, end: int, name: str, inside: _Bracket) -> None:
        if name in ("index", "output_index"):
            inside.index = bytes(text[start : self._end_of(_DIGITS, text, start, min(end, start + 16))])
        # A shorter one is a count, and no PIN. Stars would not be JSON here.
        elif inside.hides(name) and (end := self._end_of(_DIGITS, text, start, end)) - start >= 4:
            self._fill(text, start, end, b"1")

    def _read_string(
        self, text: bytearray, start: int, end: int, name: str, inside: _Bracket, depth: int
    ) -> None:
        if inside.hides(name):
            if end - start > _MAX_CHOICE_BYTES or bytes(text[start:end]) not in self._choices:
                # Its first flaw stays, so that broken JSON is still found to be broken.
                flaw = self._end_of(_VALID_STRING, text, start, end)
                self._fill(text, start, flaw)
                self._fill(text, flaw + 1, end)
        elif inside.kind == "enum":
            if end - start <= _MAX_CHOICE_BYTES and len(self._choices) < _MAX_CHOICES:
                self._choices.add(bytes(text[start:end]))
        elif depth < _MAX_STRINGS_DEEP and text.find(b"{", start, end) >= 0:
            self._hide_in_string(text, (start, end), depth)

    def _hide_in_string(self, text: bytearray, spans: Sequence[int], depth: int) -> None:
        """Reads what it holds as JSON. `spans` has the start and the end of each of its pieces."""
        inner, hidden = bytearray(), self._hidden
        for start, end, escaped in self._runs(text, spans):
            inner += escaped or text[start:end]
        if b"{" in inner:
            self._hide_in_json(inner, 0, len(inner), depth + 1)
        if self._hidden == hidden:
            return
        at = 0
        for start, end, escaped in self._runs(text, spans):
            if not escaped:
                text[start:end] = inner[at : at + end - start]
            elif inner[at] != escaped[0]:
                text[start:end] = inner[at : at + 1] * (end - start)
            at += 1 if escaped else end - start

    def _runs(self, text: bytearray, spans: Sequence[int]) -> Iterator[tuple[int, int, bytes | None]]:
        """Each stretch of plain bytes, and each escape with one byte that stands for it."""
        for number in range(0, len(spans), 2):
            at, end = spans[number : number + 2]
            while at < end:
                start, escape = at, _ESCAPE.match(text, at, end)
                if escape is None:
                    limit = min(end, at + _WINDOW_BYTES)
                    at, escaped = max(text.find(b"\\", at, limit), 0) or limit, None
                elif escape[1]:
                    at, escaped = escape.end(), bytes([min(int(escape[1], 16), 0xFF)])
                else:
                    at, escaped = escape.end(), _ESCAPED.get(bytes(escape[2]), escape[2])
                yield start, at, escaped
                self._pace()

    def _hide_word(self, text: bytearray, word: bytes) -> None:
        """Except within base64, where a key such as AAAAAAAA occurs by chance."""
        at = 0
        while at < len(text):
            self._pace()
            if (found := text.find(word, at, at + _WINDOW_BYTES + len(word))) < 0:
                at += _WINDOW_BYTES
                continue
            at, data_end = found + len(word), self._end_of(_BASE64, text, found, len(text))
            follows_data = found >= _DATA_BYTES and _BASE64.fullmatch(text, found - _DATA_BYTES, found)
            if data_end >= at + (0 if follows_data else _DATA_BYTES):
                at = data_end
            else:
                self._fill(text, found, at)

    # Each of these works a window at a time.

    def _next_mark(self, text: bytearray, at: int, end: int) -> int:
        while at < end:
            self._pace()
            if mark := _MARK.search(text, at, min(end, at + _WINDOW_BYTES)):
                return mark.start()
            at += _WINDOW_BYTES
        return end

    def _end_of(self, run: re.Pattern[bytes], text: bytearray, at: int, end: int) -> int:
        while (found := run.match(text, at, min(end, at + _WINDOW_BYTES))) and found.end() > at:
            at = found.end()
            self._pace()
        return at

    def _fill(self, text: bytearray, start: int, end: int, filler: bytes = b"*") -> None:
        self._hidden += 1
        for left, right in self._windows(start, end):
            text[left:right] = filler * (right - left)

    def _windows(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for left in range(start, end, _WINDOW_BYTES):
            self._pace()
            yield left, min(end, left + _WINDOW_BYTES)

    def _pace(self) -> None:
        if time.monotonic() < self._pause_at:
            return
        self._give_up_at = self._give_up_at or time.thread_time() + MAX_CPU_S
        if time.thread_time() > self._give_up_at:
            raise TooLargeError
        time.sleep(0)
        self._pause_at = time.monotonic() + _TURN_S
