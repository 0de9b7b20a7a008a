"""HTTP heads and chunks as they stand in a file, where h11 would refuse what an editor did to them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from proxy.diagnose.files import UnreadableError
from proxy.relay.headers import Headers, tokens, value_of

MAX_HEAD_BYTES = 1024 * 1024
_EOL = rb"(?>\r\n|\n|\r)"
_BLANK_LINE = re.compile(_EOL + rb"[ \t]*" + _EOL)
_LINE_END = re.compile(_EOL)
_DOUBLED_CR = re.compile(rb"[^\r\n]*+\r\r\n")
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]*+)?(?:" + _EOL + rb"|\Z)")
_NOTHING_MORE = re.compile(rb"\s*+\Z")


@dataclass(frozen=True, slots=True)
class Message:
    """A saved HTTP request or response, split at the end of its head."""

    headers: Headers
    head_is_whole: bool
    rest: bytes
    """All that follows the head."""

    @property
    def says_chunked(self) -> bool:
        return b"chunked" in tokens(value_of(self.headers, b"transfer-encoding"))

    @property
    def has_chunks(self) -> bool:
        """curl takes the chunk sizes out and leaves the header in."""
        return self.says_chunked and bool(_SIZE_LINE.match(self.rest))

    @property
    def length(self) -> int | None:
        value = (value_of(self.headers, b"content-length") or b"").partition(b",")[0]
        return int(value) if value.isdigit() and len(value) < 20 and not self.says_chunked else None


class Chunks(NamedTuple):
    """A saved chunked body, taken apart."""

    payloads: list[bytes]
    """Of the chunks whose size was right."""
    partial: bytes = b""
    """Of the chunk in which the file ends."""
    after_end: bytes | None = None
    """What follows the final chunk, if there is one."""
    misframed: bool = False

    @property
    def body(self) -> bytes:
        return b"".join([*self.payloads, self.partial])


def split_message(data: bytes) -> Message:
    if _DOUBLED_CR.match(data):
        # A converter put a CR before every LF, also where there was one.
        data = data.replace(b"\r\n", b"\n")
    blank = _BLANK_LINE.search(data, 0, MAX_HEAD_BYTES)
    if not blank and len(data) > MAX_HEAD_BYTES:
        raise UnreadableError("its HTTP head does not end within 1 MiB. A blank line must follow the head.")
    head, rest = (data[: blank.start()], data[blank.end() :]) if blank else (data, b"")
    fields = (line.partition(b":") for line in head.splitlines()[1:])
    return Message([(name, value.strip()) for name, _, value in fields], bool(blank), rest)


def dechunk(data: bytes) -> Chunks:
    """Converted line ends falsify the sizes, so they are put back to whichever kind makes the sizes fit."""
    readings = []
    for line_end in (None, b"\n", b"\r\n"):
        chunks = _walk(_LINE_END.sub(line_end, data) if line_end else data)
        if chunks.after_end is not None:
            return chunks
        readings.append(chunks)
    best = max(readings, key=lambda chunks: (len(chunks.payloads), not chunks.misframed))
    if best.misframed:
        raise UnreadableError(
            f"chunk {len(best.payloads) + 1} does not have the size that its size line gives, so the file "
            "was edited or the server's framing is wrong. Save the response again with `curl -isSN`."
        )
    return best


def _walk(data: bytes) -> Chunks:
    payloads: list[bytes] = []
    position = 0
    while size_line := _SIZE_LINE.match(data, position):
        start, size = size_line.end(), int(size_line[1], 16)
        if not size:
            return Chunks(payloads, after_end=data[start:])
        end = min(start + size, len(data))
        line_end = _LINE_END.match(data, end)
        if _NOTHING_MORE.match(data, end) and not line_end:
            # An editor's final newline must not pass for the end of a cut event.
            return Chunks(payloads, partial=data[start:end].rstrip())
        if not line_end:
            return Chunks(payloads, misframed=True)
        position = line_end.end()
        if not (_SIZE_LINE.match(data, position) or _NOTHING_MORE.match(data, position)):
            return Chunks(payloads, misframed=True)
        payloads.append(data[start:end])
    return Chunks(payloads)
