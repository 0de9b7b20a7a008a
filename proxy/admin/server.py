"""Serves the admin routes on their sockets."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import cast

from aiohttp import web

from proxy.runtime.address import BACKLOG

_GRACE_S = 1


@asynccontextmanager
async def serving_admin(
    app: web.Application,
    sockets: list[socket.socket],
    keep_alive_s: float,
    connect: Callable[[web.Server], web.RequestHandler],
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=keep_alive_s,
        shutdown_timeout=_GRACE_S,
    )
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        for listening in sockets:
            server = await asyncio.get_running_loop().create_server(
                lambda: connect(cast(web.Server, runner.server)), sock=listening, backlog=BACKLOG
            )
            stack.callback(server.close)
        yield
