"""The shortcut for the usual event: the same bytes as the one before, but for one string of text."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from proxy.observe.reader import Follower, Piece

_MAX_PATTERN_BYTES = 1024
# Anything longer goes to the splitter, which applies the size limit and the budget.
_MAX_EVENT_BYTES = 4096
_MAX_RUN_TEXT_BYTES = 16 * 1024
_decode_strings = msgspec.json.Decoder(list[str]).decode
_decode_string = msgspec.json.Decoder(str).decode


@dataclass(frozen=True, slots=True)
class Repeat:
    """The bytes around one event's text, by which the next such event is known without decoding it."""

    before: bytes
    after: bytes
    follower: Follower | None

    def text_of(self, data: bytes) -> str | None:
        """None unless `data` is this event again, with one valid JSON string in the text's place."""
        start, end = len(self.before), -len(self.after)
        if data[:start] != self.before or data[end:] != self.after or len(data) > _MAX_EVENT_BYTES:
            return None
        try:
            return _decode_string(data[start - 1 : end + 1])
        except (msgspec.DecodeError, ValueError):
            return None

    def run_length(self, reads: Sequence[bytes]) -> int:
        """How many of the first reads end as this event does. An event takes its read's time."""
        return [*map(bytes.endswith, reads, itertools.repeat(self.after)), False].index(False)

    def text_of_all(self, reads: Sequence[bytes]) -> str | None:
        """None unless each read of such a run is this event, with text. No Python runs per event."""
        if not all(map(bytes.startswith, reads, itertools.repeat(self.before))):
            return None
        quoted = map(operator.itemgetter(slice(len(self.before) - 1, 1 - len(self.after))), reads)
        # No JSON string holds a line feed, so a text cannot swallow one of these separators.
        texts = b"[%b]" % b"\n,".join(quoted)
        try:
            decoded = _decode_strings(texts) if len(texts) <= _MAX_RUN_TEXT_BYTES else []
        except (msgspec.DecodeError, ValueError):
            return None
        return "".join(decoded) if len(decoded) == len(reads) and all(decoded) else None


def learn(data: bytes, piece: Piece) -> Repeat | None:
    """`data` is one whole event that the full decoder has just read."""
    text, follower = piece
    if not text or len(data) > _MAX_PATTERN_BYTES or b"\\" in data or not data.endswith(b"\n\n"):
        return None
    # With no escapes the text stands there as it is. If it does so only once, that is its place.
    literal = b'"%b"' % text.encode()
    start = data.find(literal)
    if start < 0 or start != data.rfind(literal):
        return None
    return Repeat(data[: start + 1], data[start + len(literal) - 1 :], follower)
