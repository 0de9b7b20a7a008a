"""All client connections: accepting them, keeping their number within the descriptors, and closing them."""

import asyncio
import resource
import socket
import time
from collections import OrderedDict
from contextlib import closing
from typing import Any, NoReturn, cast

from aiohttp import web

from proxy.exchange import SHUTDOWN
from proxy.http.connection import Connection
from proxy.http.front import HttpFront
from proxy.runtime import sockets
from proxy.runtime.tasks import Changes
from proxy.settings import Settings

# Descriptors that clients cannot take: for the admin port, probes, and telling the others so.
RESERVED_DESCRIPTORS = 96
MAX_IDLE_ADMIN_CONNECTIONS = 32
_MAX_TURNED_AWAY = 24
_KEEP_ALIVE_S = 3630  # longer than a proxy in front keeps its side open
# A close can cross a request on its way. By then, the official SDKs no longer reuse the connection.
OLD_KEEP_ALIVE_S = 5.5


class HttpServer(web.Server):
    def __init__(self, settings: Settings, front: HttpFront) -> None:
        # Our connections call the front end themselves, so there is no handler.
        super().__init__(cast(Any, None), handler_cancellation=True)
        self.loop = asyncio.get_running_loop()
        self.front = front
        self.head_timeout_s = settings.body_timeout_s
        self.stall_timeout_s = settings.client_stall_timeout_s
        self.keep_alive_s: float = _KEEP_ALIVE_S
        self.is_old = False
        self._closings = Changes()
        self.open: set[Connection] = set()
        # Both have the oldest first. Idle is with no whole head yet, between requests, or lingering.
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._turned_away: dict[Connection, None] = {}

    def __call__(self) -> Connection:
        return Connection(self, self.front.serve)

    async def accept_on(self, listening: socket.socket) -> NoReturn:
        sockets.set_inherited_options(listening)
        with closing(await sockets.accept_on(listening, self)):
            await sockets.accept_backlog(listening, self)

    def retire(self) -> None:
        """Each connection gets at most one more answer, which tells its client to close."""
        self.is_old, self.keep_alive_s, self.front.keeps_alive = True, OLD_KEEP_ALIVE_S, False
        for connection in self.open:
            connection.close_if_idle_at(time.monotonic() + OLD_KEEP_ALIVE_S)

    async def until_finished(self) -> None:
        await self._closings.until(lambda: not self.open)

    def drop_unanswered(self) -> None:
        """As our death would. nginx then tries another instance, which it does not after a 502."""
        for connection in list(self.open):
            if (request := connection.request) and request.admitted and request.exchange.status is None:
                connection.drop(SHUTDOWN)

    def take_in(self, connection: Connection) -> None:
        """When full, the longest idle connection goes, which is the new one if all others are busy."""
        self.open.add(connection)
        self._idle[connection] = None
        if self.is_old:
            connection.close_if_idle_at(time.monotonic() + OLD_KEEP_ALIVE_S)
        # Each may need a second descriptor, for the worker.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = max(descriptors - RESERVED_DESCRIPTORS, descriptors // 2) // 2
        if len(self.open) - len(self._turned_away) <= room:
            return
        leaving, _ = self._idle.popitem(last=False)
        self._turned_away[leaving] = None
        leaving.turn_away()
        if len(self._turned_away) > _MAX_TURNED_AWAY:
            oldest = next(iter(self._turned_away))
            self.forget(oldest)
            oldest.wire.abort()

    def note_idle(self, connection: Connection) -> None:
        if connection in self.open and connection not in self._turned_away:
            self._idle[connection] = None

    def note_busy(self, connection: Connection) -> None:
        self._idle.pop(connection, None)

    def forget(self, connection: Connection) -> None:
        self.open.discard(connection)
        self._idle.pop(connection, None)
        self._turned_away.pop(connection, None)
        if self.is_old and not self.open:
            self._closings.announce()

    async def close(self, grace_s: float) -> None:
        """Lets the last answers reach the clients, then closes every connection and awaits its task."""
        tasks = [task for connection in list(self.open) if (task := connection.close_soon())]
        if tasks:
            await asyncio.wait(tasks, timeout=grace_s)
        for connection in list(self.open):
            connection.wire.abort()
        await asyncio.sleep(0)  # the transports close on the loop's next turn
        await asyncio.gather(*tasks, return_exceptions=True)


def admin_connection(server: web.Server) -> web.RequestHandler:
    """Closes the oldest idle ones past the limit, so that they cannot use up our descriptors."""
    idle = [other for other in server.connections if other.transport and not other._request_in_progress]
    for other in idle[: 1 - MAX_IDLE_ADMIN_CONNECTIONS]:
        cast(asyncio.Transport, other.transport).abort()
    return server()
