"""HTTP's chunked framing, for single whole chunks."""

from proxy.relay.cutoff import EVENT_ENDS

CRLF = b"\r\n"
LAST_CHUNK = b"0\r\n\r\n"
SMALL_CHUNK_BYTES = 2048
EVENT_CHUNK_ENDS = tuple(end + CRLF for end in EVENT_ENDS)


def frame(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def unframe(chunk: bytes) -> bytes:
    return chunk[chunk.index(CRLF) + 2 : -2]


def _size_lines() -> list[bytes]:
    # No chunk has some lengths. Those get a line that is too long for a read of that length to start with.
    lines = [bytes(SMALL_CHUNK_BYTES)] * 2 * SMALL_CHUNK_BYTES
    for size in range(1, SMALL_CHUNK_BYTES):
        line = b"%x\r\n" % size
        lines[len(line) + size + len(CRLF)] = line
    return lines


SIZE_LINES = _size_lines()
"""By a read's length: what it must start with to be one whole small chunk."""
