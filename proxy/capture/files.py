"""The two files of a capture. Each is one HTTP/1.1 message, and every later release must read them.

Of their heads, only what is known to be harmless is kept.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qsl, quote, urlencode

from proxy.capture.ranking import HEALTHY, UNKNOWN
from proxy.capture.recording import CaptureSink
from proxy.capture.stars import Stars
from proxy.exchange import Capture, Exchange, name_of
from proxy.relay.framing import CRLF, LAST_CHUNK
from proxy.relay.headers import Headers, is_compressed
from proxy.runtime.address import Address, TcpAddress, UnixAddress
from proxy.runtime.secret_names import is_secret

_KEPT_HEADERS = frozenset(
    {
        *(b"accept", b"accept-encoding", b"anthropic-beta", b"anthropic-version", b"openai-beta"),
        *(b"content-encoding", b"content-type", b"date", b"retry-after", b"server", b"user-agent"),
    }
)
_KEPT_PARAMETERS = ("stream", "beta", "starting_after")
# The history keeps the target and the headers too, and long ones would leave it room for fewer requests.
_MAX_PATH_BYTES, _MAX_PARAMETER_CHARACTERS = 512, 32
_PLAIN_VALUE = re.compile(rb"[ -~]{1,256}")
# Anything shorter, such as `EMPTY`, guards nothing, and would be found in ordinary text.
# Stars in place of a quote or a backslash could break the JSON around them.
_CREDENTIAL = re.compile(rb'[^"\\]{8,}+\Z')
_MAX_CREDENTIALS = 8
REQUEST, RESPONSE = ".request", ".response"
_FORMAT = "X-Tailrace-Capture", "1"
_NO_FINDINGS = "none"
_CULPRIT = "X-Tailrace-Quarantined", "true"
_NO_FAULT = ("completed", "cancelled/client_closed")
_VERDICT = re.compile(rb"\r\nX-Tailrace-Outcome: ([\w/]++)(?:\r\nX-Tailrace-Findings: ([\w,]++))?")
MAX_HEAD_BYTES = 8192

Contents = Iterator[bytes | bytearray]


def harmless_headers(headers: Headers, also: bytes | None = None) -> list[tuple[str, str]]:
    """Of a name that is repeated, the last value."""
    kept = {
        name.lower(): (name.decode(), value.decode())
        for name, value in headers
        if (name.lower() in _KEPT_HEADERS or name.lower() == also) and _PLAIN_VALUE.fullmatch(value)
    }
    return list(kept.values())


def harmless_target(target: bytes) -> str:
    path, _, query = target.partition(b"?")
    pairs = parse_qsl(query[:1024].decode("latin-1"))
    kept = {name: value[:_MAX_PARAMETER_CHARACTERS] for name, value in pairs if name in _KEPT_PARAMETERS}
    return quote(path[:_MAX_PATH_BYTES], safe="/%:@=+,") + (f"?{urlencode(kept)}" if kept else "")


def credentials_in(headers: Headers, target: bytes) -> list[bytes]:
    """The request's own, which a worker's refusal may quote."""
    parameters = (pair.partition(b"=")[::2] for pair in target.partition(b"?")[2].split(b"&"))
    values = [value for name, value in (*headers, *parameters) if is_secret(name.decode("latin-1"))]
    words = (value.rpartition(b" ")[2] for value in values)
    return [word for word in words if _CREDENTIAL.match(word)][:_MAX_CREDENTIALS]


def _head(first_line: str, headers: Iterable[tuple[str, str]]) -> bytes:
    return "\r\n".join([first_line, *map(": ".join, headers), "", ""]).encode()


def plan(path: str, recording: CaptureSink, exchange: Exchange, client_header: bytes | None) -> Capture:
    """What `show` needs for its curl line, so that it need not read the disk."""
    headers = harmless_headers(recording.headers, client_header)
    had_key = any(name.lower() in (b"authorization", b"x-api-key") for name, _ in recording.headers)
    capture = Capture(path, recording.method, harmless_target(recording.target), headers, had_key)
    if recording.body:
        capture.body_at = len(_request_head(capture, recording, exchange))
    return capture


def _request_head(capture: Capture, recording: CaptureSink, exchange: Exchange) -> bytes:
    ours = [("X-Request-Id", exchange.request_id), _FORMAT, ("Content-Length", str(len(recording.body)))]
    first_line = f"{capture.method} {capture.target} HTTP/1.1"
    return _head(first_line, [("Host", "localhost"), *capture.headers, *ours])


def contents(capture: Capture, recording: CaptureSink, exchange: Exchange) -> tuple[Contents, Contents]:
    """The work is done as these are read, which must be in this order."""
    stars = Stars(credentials_in(recording.headers, recording.target))
    return _request_file(capture, recording, exchange, stars), _response_file(recording, exchange, stars)


def _request_file(capture: Capture, recording: CaptureSink, exchange: Exchange, stars: Stars) -> Contents:
    yield _request_head(capture, recording, exchange)
    yield stars.over(recording.body, is_compressed=is_compressed(recording.headers))


def _response_file(recording: CaptureSink, exchange: Exchange, stars: Stars) -> Contents:
    """What the client got. An answer that was cut lacks its last chunk, or is short of its length."""
    if (head := recording.head) is None:
        return
    fields = (line.partition(b": ")[::2] for line in head.lines.split(CRLF)[1:])
    headers = [
        *harmless_headers(list(fields)),
        ("X-Request-Id", exchange.request_id),
        _FORMAT,
        ("X-Tailrace-Outcome", name_of(exchange.outcome, exchange.reason)),
        ("X-Tailrace-Findings", ",".join(sorted(set(exchange.findings or ()))) or _NO_FINDINGS),
        *[_CULPRIT] * exchange.is_culprit,
        ("Transfer-Encoding", "chunked") if head.length is None else ("Content-Length", str(head.length)),
    ]
    yield _head(f"HTTP/1.1 {head.status} ", headers)
    body = stars.over(recording.answer(), is_stream=head.event_stream, is_compressed=head.compressed)
    is_chunk = head.length is None and bool(body)
    yield b"%x\r\n" % len(body) if is_chunk else b""
    yield body
    yield CRLF if is_chunk else b""
    yield LAST_CHUNK if head.length is None and recording.is_whole else b""


def kind_of(response: bytes | bytearray) -> str:
    """From the start of a response's file. Its name cannot say, or earlier releases would not remove it."""
    if not (verdict := _VERDICT.search(head := response.partition(CRLF * 2)[0])):
        return UNKNOWN
    outcome, findings = verdict[1].decode(), (verdict[2] or b"").decode()
    if findings == _NO_FINDINGS:
        return HEALTHY if outcome in _NO_FAULT and _CULPRIT[0].encode() not in head else outcome
    # Earlier releases name no findings, but they stored a completed answer only if it had one.
    return f"{outcome} {findings}".rstrip()


def describe(capture: Capture, listening: Address, problem: str | None) -> dict[str, str | None]:
    paths = {"request": capture.path + REQUEST, "response": capture.path + RESPONSE}
    return {**paths, "curl": _curl_line(capture, listening), "problem": problem}


def _curl_line(capture: Capture, listening: Address) -> str:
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
