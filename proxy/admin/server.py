"""Serves the admin routes on their sockets. An old relay passes what it is still asked to the leading one."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Self, cast

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.admin.access import Access, refuse
from proxy.runtime import sockets
from proxy.runtime.address import address_of
from proxy.runtime.client import session_for

_GRACE_S = 1
_POLL_S = 0.05
_OF_ONE_HOP = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding", "upgrade"}


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, text) for name, text in headers.items() if name.lower() not in _OF_ONE_HOP]


class AdminServer:
    def __init__(
        self,
        app: web.Application,
        access: Access,
        listening: list[socket.socket],
        keep_alive_s: float,
        connect: Callable[[web.Server], web.RequestHandler],
    ) -> None:
        self._access = access
        self._listening = listening
        self._address = address_of(listening[0])
        self._connect = connect
        self._accepting: list[asyncio.Server] = []
        self._is_old = False
        self._busy = 0
        app.middlewares.append(self._handle)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=keep_alive_s,
            shutdown_timeout=_GRACE_S,
        )

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop_accepting()
        await self._runner.cleanup()
        self._access.close()

    async def accept(self) -> None:
        server = cast(web.Server, self._runner.server)
        for listening in self._listening:
            self._accepting.append(await sockets.accept_on(listening, lambda: self._connect(server)))

    def retire(self) -> None:
        self._is_old = True
        self._stop_accepting()

    async def until_finished(self, idle_s: float) -> None:
        """Gives idle connections that long for a last request."""
        server, loop = cast(web.Server, self._runner.server), asyncio.get_running_loop()
        due_at = loop.time() + idle_s
        while self._busy or (server.connections and loop.time() < due_at):  # noqa: ASYNC110  # no event
            await asyncio.sleep(_POLL_S)

    def _stop_accepting(self) -> None:
        while self._accepting:
            self._accepting.pop().close()

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._busy += 1
        try:
            response = await (self._forward(request) if self._is_old else handler(request))
        finally:
            self._busy -= 1
        if self._is_old:
            response.force_close()
        return response

    async def _forward(self, request: web.Request) -> web.Response:
        """No route reads a body."""
        headers = _end_to_end(request.headers) + await self._access.headers_for_leader(request)
        try:
            async with (
                session_for(self._address) as session,
                session.request(request.method, request.rel_url, headers=headers) as answer,
            ):
                kept = _end_to_end(answer.headers)
                return web.Response(status=answer.status, headers=kept, body=await answer.read())
        except (aiohttp.ClientError, ValueError):
            return refuse(503, "tailrace has been reloaded. Send the request again.")
