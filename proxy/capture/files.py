"""The two files of a capture. Each is one HTTP/1.1 message, and every later release must read them."""

import shlex
from collections.abc import Iterable, Iterator

from proxy.capture import hiding
from proxy.capture.recording import Recording
from proxy.capture.stars import Stars
from proxy.exchange import Capture, Exchange, name_of
from proxy.relay.chunks import CRLF, LAST_CHUNK
from proxy.relay.headers import is_compressed
from proxy.runtime.address import Address, TcpAddress, UnixAddress

REQUEST, RESPONSE = ".request", ".response"
_FORMAT = "X-Tailrace-Capture", "1"

Pieces = Iterator[bytes | bytearray]


def _head(first_line: str, headers: Iterable[tuple[str, str]]) -> bytes:
    return "\r\n".join([first_line, *map(": ".join, headers), "", ""]).encode()


def plan(path: str, recording: Recording, exchange: Exchange, client_header: bytes | None) -> Capture:
    """What `show` needs for its curl line, so that it need not read the disk."""
    headers = hiding.harmless_headers(recording.headers, client_header)
    had_key = any(name.lower() in (b"authorization", b"x-api-key") for name, _ in recording.headers)
    capture = Capture(path, recording.method, hiding.harmless_target(recording.target), headers, had_key)
    if recording.body:
        capture.body_at = len(_request_head(capture, recording, exchange))
    return capture


def _request_head(capture: Capture, recording: Recording, exchange: Exchange) -> bytes:
    ours = [("X-Request-Id", exchange.request_id), _FORMAT, ("Content-Length", str(len(recording.body)))]
    first_line = f"{capture.method} {capture.target} HTTP/1.1"
    return _head(first_line, [("Host", "localhost"), *capture.headers, *ours])


def contents(capture: Capture, recording: Recording, exchange: Exchange) -> tuple[Pieces, Pieces]:
    """The work is done as these are read, which must be in this order."""
    stars = Stars(hiding.credentials_in(recording.headers, recording.target))
    return _request_file(capture, recording, exchange, stars), _response_file(recording, exchange, stars)


def _request_file(capture: Capture, recording: Recording, exchange: Exchange, stars: Stars) -> Pieces:
    yield _request_head(capture, recording, exchange)
    yield stars.over(recording.body, is_compressed=is_compressed(recording.headers))


def _response_file(recording: Recording, exchange: Exchange, stars: Stars) -> Pieces:
    """What the client got. An answer that was cut lacks its last chunk, or is short of its length."""
    if (head := recording.head) is None:
        return
    fields = (line.partition(b": ")[::2] for line in head.lines.split(CRLF)[1:])
    headers = [
        *hiding.harmless_headers(list(fields)),
        ("X-Request-Id", exchange.request_id),
        _FORMAT,
        ("X-Tailrace-Outcome", name_of(exchange.outcome, exchange.reason)),
        ("Transfer-Encoding", "chunked") if head.length is None else ("Content-Length", str(head.length)),
    ]
    yield _head(f"HTTP/1.1 {head.status} ", headers)
    body = stars.over(recording.answer(), is_stream=head.event_stream, is_compressed=head.compressed)
    is_chunk = head.length is None and bool(body)
    yield b"%x\r\n" % len(body) if is_chunk else b""
    yield body
    yield CRLF if is_chunk else b""
    yield LAST_CHUNK if head.length is None and recording.is_whole else b""


def curl_line(capture: Capture, listening: Address) -> str:
    """A line for any POSIX shell. The key is the operator's to give, since none is stored."""
    words = ["curl", "-isSN", "-X", capture.method]
    if isinstance(listening, UnixAddress):
        words += ["--unix-socket", str(listening.path.absolute()), f"http://localhost{capture.target}"]
    else:
        host = "127.0.0.1" if listening.host in ("0.0.0.0", "::") else listening.host
        words.append(f"http://{TcpAddress(host, listening.port)}{capture.target}")
    for name, value in capture.headers:
        if name.lower() not in ("user-agent", "accept-encoding") and value != "*/*":
            words += ["-H", f"{name}: {value}"]
    line = shlex.join(words) + (' -H "Authorization: Bearer $OPENAI_API_KEY"' if capture.had_key else "")
    if capture.body_at is None:
        return line
    return f"tail -c +{capture.body_at + 1} {shlex.quote(capture.path + REQUEST)} | {line} --data-binary @-"
