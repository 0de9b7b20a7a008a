"""Writes stars over the secrets in a capture's bodies: one for each byte, so that lengths and offsets hold.

No JSON parser would do, since what gets captured is often cut or broken. This blocks, so only the writer's
thread runs it.
"""

import re
import time
from array import array
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proxy.capture.leads import LEAD, MAX_LEAD_BYTES, STRING, secret_after
from proxy.capture.recording import TooLargeError
from proxy.runtime.secret_names import is_secret_in_body

MAX_CPU_S = 10
# A search or a copy holds the interpreter's lock, so the event loop gets it back between two windows.
_WINDOW_BYTES = 32 * 1024
_SEARCH_BYTES = 4 * 1024  # a search for names is the slower by far
_TURN_S = 0.0005
_MAX_STRINGS_DEEP, _MAX_BRACKETS_DEEP = 3, 64
_MAX_TEXTS = 16384
_MAX_CHOICES, _MAX_CHOICE_BYTES = 16384, 256
_DATA_BYTES = 64

_MARK = re.compile(rb"""[{}\[\]"']""")
# Single quotes too: models write them by mistake, and an error may quote a request as Python prints it.
_NAME = re.compile(rb"""(["'])([^"'\\]{1,128}+)\1\s{0,256}+:\s{0,256}+""")
_LABEL = re.compile(rb"[\w .-]{1,128}+")
_VALID_STRING = re.compile(rb'(?:[^\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
# After a quote, this shows one too many or too few.
_STRAY = re.compile(rb"[^\s,:\]}]")
_CLOSING = re.compile(rb"""["'][ \t]{0,256}+(?:[,)\]}\r\n]|\Z)|\s{0,8}+</""")
# A line that begins with a word is no more of a JSON value.
_PROSE = re.compile(rb"""\n[^\n/#A-Za-z\x80-\xff]{0,256}+(?![Tt]rue|[Ff]alse|null|None)[A-Za-z\x80-\xff]""")
_LINE = re.compile(rb"[^\r\n]*+")
_WORTH_READING = re.compile(rb"[{=:>\\]|--")
_ESCAPE = re.compile(rb"\\(?:u([0-9a-fA-F]{4})|(.?))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"": b"\\"}
_DIGITS = re.compile(rb"\d*+")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+")

_Kind = Literal["plain", "secret", "schema", "enum", "logprobs", "delta"]
_KIND_BY_NAME: dict[str, _Kind] = {
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), "schema"),
    "dependentRequired": "schema",
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "completion_probabilities"), "logprobs"),
    **dict.fromkeys(("delta", "choices"), "delta"),
    "enum": "enum",
}
# One of these and `value` make a pair, as in a form's fields or a container's variables.
_LABELS = ("name", "key", "field", "label")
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

    kind: _Kind = "plain"
    index: bytes = b"0"
    """Which choice, call or block of an answer it is."""
    is_labelled_secret: bool = False
    value: tuple[int, int] = (0, 0)
    """Where its `value` is, in case the label comes later."""

    def hides(self, name: str) -> bool:
        is_named = is_secret_in_body(name) or (self.is_labelled_secret and name.lower() == "value")
        return (is_named and self.kind != "logprobs") or self.kind == "secret"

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
    ) -> Sequence[int]:
        """Within a string, it returns the start and the end of each string there that it has dealt with."""
        outside, brackets, name, value_at = _Bracket(), deque[_Bracket](maxlen=_MAX_BRACKETS_DEEP), "", -1
        stray_end, done = -1, array("I")
        while True:
            gap_at, at = at, found.start() if (found := self._search(_MARK, text, at, end)) else end
            if at >= end:
                return done
            if brackets and brackets[-1].kind == "secret" and self._search(_PROSE, text, gap_at, at):
                brackets.clear()  # they were never closed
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
                start, at = at + 1, self._end_of(STRING[mark], text, at + 1, end)
                if pieces is not None and (name == "delta" or (inside.kind == "delta" and name in _PIECES)):
                    pieces.append((name, tuple(brackets), start, at))
                    if len(pieces) > _MAX_TEXTS:
                        raise TooLargeError
                elif not inside.hides(name):
                    self._read_string(text, start, at, name, inside, depth)
                elif (stop := self._hide_value(text, start, at, at if start == stray_end else end)) < at:
                    at, value_at = stop, -1
                    continue
                if _STRAY.match(text, at + 1, end) and at < end:
                    value_at, stray_end = at, at + 1  # so this quote may open a name, or go on
                    continue
                if brackets and 0 < depth < _MAX_STRINGS_DEEP and _CLOSING.match(text, at, end):
                    done.extend((start, at))
            at += 1

    def _hide_in_text(self, text: bytearray, at: int, end: int, depth: int) -> None:
        done = self._hide_in_json(text, at, end, depth + 1) if text.find(b"{", at, end) >= 0 else ()
        while lead := self._search(LEAD, text, at, end):
            at = lead.end()
            if (place := bisect(done, lead.start())) % 2:
                at = done[place]  # read again with its escapes, it would seem to be one long line
            elif value := secret_after(lead, text, end):
                at = self._hide_value(text, value.start, self._end_of(value.run, text, value.start, end), end)

    def _hide_value(self, text: bytearray, start: int, stop: int, end: int) -> int:
        """Returns where it ended: at its first line break, unless it is seen to close before `end`."""
        if not _CLOSING.match(text, stop, end):
            stop = self._end_of(_LINE, text, start, stop)
        if stop - start > _MAX_CHOICE_BYTES or bytes(text[start:stop]) not in self._choices:
            # Its first flaw stays, so that broken JSON is still found to be broken.
            flaw = self._end_of(_VALID_STRING, text, start, stop)
            self._fill(text, start, flaw)
            self._fill(text, flaw + 1, stop)
        return stop

    def _read_number(self, text: bytearray, start: int, end: int, name: str, inside: _Bracket) -> None:
        if name in ("index", "output_index"):
            inside.index = bytes(text[start : self._end_of(_DIGITS, text, start, min(end, start + 16))])
        # A shorter one is a count, and no PIN. Stars would not be JSON here.
        elif inside.hides(name) and (end := self._end_of(_DIGITS, text, start, end)) - start >= 4:
            self._fill(text, start, end, b"1")

    def _read_string(
        self, text: bytearray, start: int, end: int, name: str, inside: _Bracket, depth: int
    ) -> None:
        if inside.kind == "enum":
            if end - start <= _MAX_CHOICE_BYTES and len(self._choices) < _MAX_CHOICES:
                self._choices.add(bytes(text[start:end]))
            return
        if name.lower() == "value":
            inside.value = start, end
        elif name.lower() in _LABELS and _LABEL.fullmatch(text, start, end):
            inside.is_labelled_secret |= is_secret_in_body(text[start:end].decode())
            if inside.hides("value"):
                self._hide_value(text, *inside.value, len(text))
        if depth < _MAX_STRINGS_DEEP and self._search(_WORTH_READING, text, start, end):
            if text.find(b"\\", start, end) < 0:
                self._hide_in_text(text, start, end, depth)  # which saves a copy of each image
            else:
                self._hide_in_string(text, (start, end), depth)

    def _hide_in_string(self, text: bytearray, spans: Sequence[int], depth: int) -> None:
        """Reads it without its escapes. `spans` has the start and the end of each of its pieces."""
        inner, hidden = bytearray(), self._hidden
        for start, end, escaped in self._runs(text, spans):
            inner += escaped or text[start:end]
        self._hide_in_text(inner, 0, len(inner), depth)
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

    def _search(self, short: re.Pattern[bytes], text: bytearray, at: int, end: int) -> re.Match[bytes] | None:
        while at < end:
            self._pace()
            found = short.search(text, at, min(end, at + _SEARCH_BYTES + MAX_LEAD_BYTES))
            at += _SEARCH_BYTES
            # One that begins later may be cut short.
            if found and found.start() < at:
                return found
        return None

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
