"""Finds the place for a GOAWAY among the HTTP/2 frames that a server sends. It does no I/O."""

_HEADER_BYTES = 9
_HEADERS, _GOAWAY, _CONTINUATION = 0x1, 0x7, 0x9
_END_HEADERS = 0x4

GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
"""With the highest stream id and no error, so calls that cross it are still served (RFC 9113, 6.8)."""


class Frames:
    """Of one connection, from the server to the client."""

    def __init__(self) -> None:
        self._header = b""
        self._payload_left = 0
        # The server's SETTINGS must come first (3.4), and nothing may split a block of headers (4.3).
        self._may_follow = False
        self._wants_goaway = self._has_goaway = False

    def go_away(self) -> bytes:
        """The GOAWAY, if it can be sent now. Otherwise a later `pass_on` includes it."""
        self._wants_goaway = True
        return self.pass_on(b"")

    def pass_on(self, chunk: bytes) -> bytes:
        """What to send for a chunk of the server's."""
        at = 0
        # A second GOAWAY must not name a higher stream than the first, so the server's own ends the search.
        while not self._has_goaway:
            if self._wants_goaway and self._may_follow and not self._header and not self._payload_left:
                self._has_goaway = True
                return chunk[:at] + GOAWAY + chunk[at:]
            if at == len(chunk):
                break
            at += self._skip_payload(len(chunk) - at) or self._read_header(chunk, at)
        return chunk

    def _skip_payload(self, available: int) -> int:
        count = min(self._payload_left, available)
        self._payload_left -= count
        return count

    def _read_header(self, chunk: bytes, at: int) -> int:
        part = chunk[at : at + _HEADER_BYTES - len(self._header)]
        self._header += part
        if len(self._header) == _HEADER_BYTES:
            header, self._header = self._header, b""
            kind, flags = header[3:5]
            self._payload_left = int.from_bytes(header[:3])
            self._may_follow = kind not in (_HEADERS, _CONTINUATION) or bool(flags & _END_HEADERS)
            self._has_goaway = kind == _GOAWAY
        return len(part)
