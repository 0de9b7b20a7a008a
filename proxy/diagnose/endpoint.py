"""Asks one live endpoint, and observes its answer as the relay would."""

import errno
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from proxy.observe.asked import read_request
from proxy.observe.findings import Finding
from proxy.observe.observer import BROKEN, Answer, Cut, Observer, Policy, Verdict
from proxy.observe.plain import GATEWAY_STATUSES, is_page
from proxy.observe.rules import COMPRESSED_STREAM
from proxy.plugin.protocol import HEADER
from proxy.worker.plugin import Ability

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TIMEOUT_S = 120
_CONNECT_TIMEOUT_S = 10
_MAX_BODY_BYTES = 16 * 1024 * 1024
# A shorter key is a placeholder such as "x", and masking it would garble the answer.
_MIN_KEY_CHARACTERS = 6
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_API_PATH = re.compile(r"(/v1)?(/(chat/completions|completions|models|responses|messages))?/*$")
_MAX_HELLO_BYTES = 4096
_NO_TAILRACE = "That needs a tailrace with RECOVER in front of this worker."
_BARE = Ability(
    None,
    "It has no plugin and no /tokenize, so RECOVER could only retry requests with no output.",
    is_on=False,
)
_BARE_WITH_TOKENIZER = Ability(
    "text",
    "It has no plugin, so RECOVER could continue only plain text. `tailrace plugin DIR` adds the rest.",
    is_on=False,
)
_TOO_SLOW = Cut("timed_out", "worker_silent")


class UnreachableError(Exception):
    """Nothing could be learned. Its text says why, and what to do."""


@dataclass(frozen=True, slots=True)
class TimedRead:
    """One read of a response: when it came, and how many bytes and output events it held."""

    at_s: float
    wire_bytes: int
    outputs: int


@dataclass
class Observed:
    """A response that `doctor` got, with its verdict."""

    status: int
    server: str
    compressed: bool
    body: bytes
    verdict: Verdict
    arrivals: list[TimedRead] = field(default_factory=list)

    @property
    def findings(self) -> set[str]:
        return {finding.rule.name for finding in self.verdict.findings}


def root_of(url: str) -> str:
    """The URL less its /v1 and what follows, and less any password or query."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and not parts.netloc.endswith(":") and not re.search(r"\s", parts.netloc)
    except ValueError:
        usable = False
    if not usable:
        raise UnreachableError("This is not an http or https URL. Give one such as http://127.0.0.1:8080/v1")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_API_PATH.sub('', parts.path, count=1)}"


def _masked(body: bytes, key: str | None) -> bytes:
    """Servers quote the key in their errors. The length is kept, so that offsets stay true."""
    return body.replace(key.encode(), b"*" * len(key)) if key and len(key) >= _MIN_KEY_CHARACTERS else body


def _explain(error: Exception) -> UnreachableError:
    if isinstance(error, aiohttp.InvalidURL | UnicodeError):
        return UnreachableError("The URL is malformed. Give one such as http://127.0.0.1:8080/v1")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        return UnreachableError(f"Bad certificate: {why}. To trust a private CA, set SSL_CERT_FILE.")
    if isinstance(error, aiohttp.ClientSSLError):
        return UnreachableError("The TLS handshake failed. If the server speaks plain HTTP, use http://")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return UnreachableError("The host name was not found. Check its spelling.")
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.errno in (errno.ECONNREFUSED, None):
            return UnreachableError("Connection refused. Check the port, and that the server has started.")
        return UnreachableError(f"Cannot connect: {error.strerror}.")
    if isinstance(error, TimeoutError):
        return UnreachableError("No answer in time. Check the address, and any firewall on the way.")
    return UnreachableError(
        "The server closed the connection or did not speak HTTP. Check http:// and https://"
    )


class ApiClient:
    """A client for one OpenAI-compatible URL."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self.root = root_of(url)
        self.model = ""
        self._session = session
        self._key = key
        # As the SDKs ask: a layer that compresses only when invited would otherwise go unseen.
        self._headers = {"Accept-Encoding": "gzip, deflate", "Accept": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    async def find_model(self) -> str:
        status, body = await self.get("/v1/models")
        self.check_key(status)
        with suppress(msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
            return str(msgspec.json.decode(body)["data"][0]["id"])
        if status in GATEWAY_STATUSES and is_page(body):
            raise UnreachableError(
                f"It answers {status} with a proxy's own page: that proxy cannot reach the server behind it. "
                "Read the proxy's error log."
            )
        if status == 503:
            raise UnreachableError("It answers 503: the worker is not ready. Try again once it has loaded.")
        raise UnreachableError(
            f"GET /v1/models answered {status} and named no model. Check the URL, or give --model."
        )

    def check_key(self, status: int) -> None:
        if status == 401 or (status == 403 and not self._key):
            raise UnreachableError(
                "The API key was refused. Check OPENAI_API_KEY."
                if self._key
                else "The API key is missing. Set OPENAI_API_KEY."
            )

    async def get(self, path: str) -> tuple[int, bytes]:
        try:
            async with self._open("GET", path, None, {"Accept-Encoding": "identity"}) as response:
                return response.status, _masked(await _read_up_to(_MAX_BODY_BYTES, response), self._key)
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            raise _explain(error) from None

    async def ability(self) -> Ability | None:
        """A tailrace says it in the body, and a bare worker's plugin in a header. None if it will not say."""
        asking = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        try:
            async with self._open("GET", "/v1/models", None, asking | {HEADER: "hello"}) as response:
                said, body = response.headers.get(HEADER, ""), await _read_up_to(_MAX_HELLO_BYTES, response)
            if able := Ability.of(said):
                return Ability(able.by, f"{able.sentence} {_NO_TAILRACE}", is_on=False)
            if response.status not in (200, 404):
                return None
            if told := _told_by_tailrace(_masked(body, self._key)):
                return told
            prompt = msgspec.json.encode({"model": self.model, "prompt": "Hi"})
            async with self._open("POST", "/tokenize", prompt, asking) as response:
                return _BARE_WITH_TOKENIZER if response.status == 200 else _BARE
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            raise _explain(error) from None

    def open_stream(self, route: str, fields: dict[str, Any], *, typed: bool = True) -> Any:
        headers = {"X-Tailrace-Timing": "1"} | ({"Content-Type": "application/json"} if typed else {})
        return self._open("POST", route, self._body(fields), headers)

    async def ask(self, route: str, fields: dict[str, Any], *, typed: bool = True) -> Observed:
        sent_at = monotonic()
        try:
            async with self.open_stream(route, fields, typed=typed) as response:
                reads, cut = await _read_all(response, sent_at)
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            raise _explain(error) from None
        # Only now, so that judging cannot delay the reading that it times.
        return _observe(response, read_request(route, "", self._body(fields)), reads, cut, self._key)

    def _body(self, fields: dict[str, Any]) -> bytes:
        return msgspec.json.encode({"model": self.model, "stream": True} | fields)

    def _open(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        return self._session.request(
            method,
            self.root + path,
            data=body,
            headers=self._headers | headers,
            skip_auto_headers=["Content-Type"],
            auto_decompress=False,
            allow_redirects=False,  # the key goes to the given address alone
            timeout=aiohttp.ClientTimeout(TIMEOUT_S, sock_connect=_CONNECT_TIMEOUT_S),
        )


def _told_by_tailrace(body: bytes) -> Ability | None:
    with suppress(msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
        told = msgspec.json.decode(body)["recovery"]
        by = told["by"] if told["by"] in ("tokens", "text") else None
        return Ability(by, str(told["message"]), bool(told["on"]))
    return None


async def _read_up_to(limit_bytes: int, response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < limit_bytes and (piece := await response.content.readany()):
        body += piece
    return body


async def _read_all(
    response: aiohttp.ClientResponse, sent_at: float
) -> tuple[list[tuple[float, bytes]], Cut | None]:
    reads, size = [], 0
    try:
        while size < _MAX_BODY_BYTES and (piece := await response.content.readany()):
            reads.append((monotonic() - sent_at, piece))
            size += len(piece)
    except TimeoutError:
        return reads, _TOO_SLOW
    except aiohttp.ClientError:
        return reads, BROKEN
    return reads, None if size < _MAX_BODY_BYTES else BROKEN


def _observe(
    response: aiohttp.ClientResponse,
    asked: Any,
    reads: list[tuple[float, bytes]],
    cut: Cut | None,
    key: str | None,
) -> Observed:
    compressed = response.headers.get("Content-Encoding", "identity").lower() != "identity"
    streams = response.content_type == "text/event-stream"
    observer = Observer(Policy(), asked, Answer(response.status, streams))
    inflate = zlib.decompressobj(_GZIP_OR_ZLIB).decompress
    plain, ends = bytearray(), []
    for _, piece in reads:
        try:
            plain += inflate(piece, max(1, _MAX_BODY_BYTES - len(plain))) if compressed else piece
        except zlib.error:
            cut = BROKEN
            break
        ends.append(len(plain))
    body, arrivals = _masked(bytes(plain), key), []
    for (at_s, piece), (start, end) in zip(reads, pairwise([0, *ends]), strict=False):
        outputs = observer.timing.outputs
        observer.feed([body[start:end]], [at_s])
        arrivals.append(TimedRead(at_s, len(piece), observer.timing.outputs - outputs))
    observer.end(clean=cut is None)
    verdict = observer.verdict(cut, lag_s=0)
    if compressed and streams:
        verdict.findings.insert(0, Finding(COMPRESSED_STREAM, 0, 0, "The event stream is compressed."))
    return Observed(response.status, response.headers.get("Server", ""), compressed, body, verdict, arrivals)
