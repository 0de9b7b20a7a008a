"""The socket on which `tailrace reload` reaches the keeper. Only the service's user and root may use it.

Its name is abstract, so it needs no folder that both sides can see and leaves no file behind. Anyone can bind
such a name, so ours ends in a random part, and the keeper proves itself by showing its admin socket.
"""

import asyncio
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from proxy.runtime.address import Address, TcpAddress, address_of
from proxy.runtime.channel import Channel, Message
from proxy.runtime.sockets import peer_of
from proxy.runtime.tasks import within

_PREFIX = "tailrace/"
_MAX_WAITING = 32
_CONNECTION_S = 600
_SHORTAGE_S = 0.25


class Advertised(NamedTuple):
    """A socket that claims to be a keeper's."""

    name: str
    key: str
    pid: str


def key_of(admin: Address) -> str:
    """The host is left out, since several names can stand for it."""
    if isinstance(admin, TcpAddress):
        return str(admin.port)
    return hashlib.sha256(os.fsencode(admin.path.resolve())).hexdigest()[:16]


def advertised() -> list[Advertised]:
    """Those in this network namespace. An accepted connection shows under its listener's name too."""
    names = set(Path("/proc/net/unix").read_text(errors="replace").split())
    ours = sorted(name[1:] for name in names if re.fullmatch(rf"@{_PREFIX}\w+/\d+/\w+", name, re.ASCII))
    return [Advertised(f"\0{name}", *name.split("/")[1:3]) for name in ours]


def listen_for_reloads(admin: socket.socket) -> socket.socket:
    name = f"\0{_PREFIX}{key_of(address_of(admin))}/{os.getpid()}/{secrets.token_hex(8)}"
    listening = socket.create_server(name, family=socket.AF_UNIX)
    listening.setblocking(False)
    return listening


async def serve_reloads(
    listening: socket.socket, admin: list[socket.socket], reload: Callable[[Message], Awaitable[Message]]
) -> NoReturn:
    channels: set[Channel] = set()

    async def serve(channel: Channel) -> None:
        with closing(channel):
            await within(_CONNECTION_S, channel.run())
        channels.remove(channel)

    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                connected, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:
                await asyncio.sleep(_SHORTAGE_S)
                continue
            channel = Channel(connected)
            if peer_of(connected).user not in (0, os.geteuid()):
                refusal = "Only root and the user who runs tailrace may reload it. Use sudo."
            elif len(channels) >= _MAX_WAITING:
                refusal = "Too many reloads are waiting. Try again when they have ended."
            else:
                with suppress(OSError):  # the ports have been closed, since the service is ending
                    channel.send_descriptors([listening.fileno() for listening in admin])
                channel.send("greeting", refusal=None)
                channel.handlers["reload"] = reload
                channels.add(channel)
                tasks.create_task(serve(channel), name="reload command")
                continue
            channel.send("greeting", refusal=refusal)
            channel.close()
            await asyncio.sleep(0)  # `sock_accept` does not yield while connections keep coming
