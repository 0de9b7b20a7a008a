"""The HTTP front end: reads a client's request and hands it to the relay."""

import functools
import re
import time
from collections.abc import Callable

import msgspec
from aiohttp import HttpVersion10, HttpVersion11, web

from proxy.exchange import CLIENT_CLOSED, MAX_LOGGED_CHARACTERS, EndedError, Ending, Exchange, refusal
from proxy.gate.admission import Admission
from proxy.gate.routes import route_of
from proxy.gate.screen import Screen
from proxy.http.connection import Connection
from proxy.http.malformed import MAX_HEAD_BYTES, head_too_large
from proxy.http.sink import HttpSink
from proxy.relay import headers
from proxy.relay.flights import Flight, Flights
from proxy.relay.request import WorkerRequest
from proxy.settings import Settings

_SCHEME_AND_HOST = re.compile(r"^[a-z][a-z0-9+.-]*://[^/?#]*/?", re.IGNORECASE)
_STREAM_IN_QUERY = re.compile(r"[?&]stream=(?:true|1)(?:&|$)", re.IGNORECASE)


def _loggable(text: str | None) -> str | None:
    """aiohttp keeps bytes that are not UTF-8 as lone surrogates, which JSON readers refuse."""
    return text and text[:MAX_LOGGED_CHARACTERS].encode(errors="replace").decode()


def _wants_websocket(request: web.BaseRequest) -> bool:
    return (
        request.method == "GET"
        and request.version == HttpVersion11
        and not request.body_exists
        and request.headers.get("Upgrade", "").lower() == "websocket"
        and b"upgrade" in headers.tokens(headers.value_of(request.raw_headers, b"connection"))
    )


def _check_syntax(request: web.BaseRequest, target: str) -> None:
    """What aiohttp's parser lets through, but the worker might read in another way than we do."""
    if len(target) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers) > MAX_HEAD_BYTES:
        raise head_too_large()
    coding = request.headers.get("Transfer-Encoding")
    if request.version not in (HttpVersion10, HttpVersion11):
        message = "tailrace speaks HTTP/1.1 and HTTP/1.0 only. Use one of them."
    elif request.method == "CONNECT":
        message = "tailrace is not a forward proxy. Send it the request itself, not CONNECT."
    elif "#" in target:
        message = "The request target has a fragment. Leave it out, or write # as %23."
    elif coding is not None and (coding.lower() != "chunked" or request.version == HttpVersion10):
        message = "The body's length is ambiguous. Send a Content-Length, or chunked alone over HTTP/1.1."
    else:
        return
    raise refusal(400, "bad_request", message)


class HttpFront:
    def __init__(
        self,
        settings: Settings,
        flights: Flights,
        admission: Admission,
        readiness: Callable[[], tuple[int, dict[str, object]]],
        is_draining: Callable[[], bool],
    ) -> None:
        self._screen = Screen(settings)
        self._client_header = settings.client_header
        self._flights = flights
        self._admission = admission
        self._readiness = readiness
        self._is_draining = is_draining

    async def serve(self, connection: Connection, request: web.BaseRequest) -> bool:
        target = request.raw_path
        if not target.startswith("/"):
            target = _SCHEME_AND_HOST.sub("/", target)
        path = target.partition("?")[0].partition("#")[0]
        exchange = Exchange(
            request_id=headers.request_id_from(request.headers.get("X-Request-Id")),
            started_at=time.monotonic(),
            peer=connection.peer,
            client=_loggable(request.headers.get(self._client_header)) if self._client_header else None,
            user_agent=_loggable(request.headers.get("User-Agent")),
            method=request.method,
            path=_loggable(path),
            route=route_of(path),
        )
        sink = HttpSink(connection, exchange, http10=request.version == HttpVersion10)
        sink.keep_alive = self._may_keep_alive(request)
        is_read = request.method in ("GET", "HEAD")
        if is_read and path == "/health":
            status, document = self._readiness()
            sink.answer(status, msgspec.json.encode(document))
        else:
            exchange.reported = not (is_read and path == "/metrics")
            receive = functools.partial(self._receive, connection, request, sink, target, path)
            try:
                await self._flights.fly(exchange, sink, receive, request.headers)
            finally:
                connection.occupant = None
        return await sink.leave(unread_input=not request.content.is_eof())

    async def refuse(self, connection: Connection, ending: Ending) -> bool:
        async def receive(_: Flight) -> WorkerRequest:
            raise EndedError(ending)

        exchange = Exchange(headers.request_id_from(None), time.monotonic(), peer=connection.peer)
        sink = HttpSink(connection, exchange, http10=False)
        await self._flights.fly(exchange, sink, receive, {})
        return await sink.leave(unread_input=True)

    def _may_keep_alive(self, request: web.BaseRequest) -> bool:
        # After an unread body or an upgrade, the next byte is not known to begin a request. During a
        # drain, clients should take their next request elsewhere.
        return (
            request.keep_alive
            and request.content.is_eof()
            and not self._is_draining()
            and "Upgrade" not in request.headers
        )

    async def _receive(
        self,
        connection: Connection,
        request: web.BaseRequest,
        sink: HttpSink,
        target: str,
        path: str,
        flight: Flight,
    ) -> WorkerRequest:
        exchange, body = flight.exchange, flight.body
        try:
            _check_syntax(request, target)
        except EndedError:
            sink.keep_alive = False
            raise
        self._screen.check_route(path)
        if request.body_exists:
            self._screen.check_content_type(exchange.route, request.headers.get("Content-Type", ""))
            body.declare(request.content_length or 0)
        if exchange.reported:
            self._admission.check()
        if connection.gone:
            raise EndedError(CLIENT_CLOSED)
        connection.occupant = flight

        if not request.content.is_eof():
            if not sink.http10 and request.headers.get("Expect", "").lower() == "100-continue":
                connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await body.receive(request.content.readany)
            sink.keep_alive = self._may_keep_alive(request)
        elif request.body_exists:
            body.add(request.content.read_nowait())

        websocket = _wants_websocket(request)
        generates = request.method == "POST" or bool(_STREAM_IN_QUERY.search(target))
        needs_slot = (
            generates or websocket or "text/event-stream" in request.headers.get("Accept", "").lower()
        )
        return WorkerRequest(
            request.method,
            target.encode(errors="surrogateescape"),
            request.raw_headers,
            request.body_exists,
            generates,
            needs_slot,
            websocket,
            wants_timing="X-Tailrace-Timing" in request.headers,
        )
