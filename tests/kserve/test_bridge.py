"""How the bridge ends a connection when one side closes, or stops reading."""

import asyncio
import contextlib
import socket

from proxy.kserve.bridge import Bridge
from tests.support.waiting import PATIENCE_S

REPLY = (bytes([0, 0x40, 0, 0, 0, 0, 0, 0, 1]) + bytes(0x4000)) * 64


@contextlib.asynccontextmanager
async def bridged(folder, send_timeout_s):
    """Yields the bridge, a client's socket, and the server's socket for that client."""
    front, back = str(folder / "front"), str(folder / "back")
    with (
        socket.create_server(front, family=socket.AF_UNIX) as port,
        socket.create_server(back, family=socket.AF_UNIX) as listening,
        socket.socket(socket.AF_UNIX) as client,
    ):
        async with asyncio.timeout(PATIENCE_S):
            bridge = Bridge([port], back, send_timeout_s)
            bridge.accept()
            client.connect(front)
            client.setblocking(False)
            listening.setblocking(False)
            server, _ = await asyncio.get_running_loop().sock_accept(listening)
            with server:
                yield bridge, client, server
            await bridge.close()


async def test_a_client_that_keeps_sending_gets_all_that_the_server_sent_before_it_closed(socket_dir):
    loop, heard = asyncio.get_running_loop(), bytearray()

    async def reply_and_close(server):
        await loop.sock_sendall(server, REPLY)
        server.close()

    async with bridged(socket_dir, PATIENCE_S) as (_, client, server), asyncio.TaskGroup() as tasks:
        tasks.create_task(reply_and_close(server))
        while chunk := await loop.sock_recv(client, 4096):
            heard += chunk
            await loop.sock_sendall(client, b"window")
    assert heard == REPLY


async def test_a_client_that_reads_nothing_is_cut(socket_dir):
    async with bridged(socket_dir, 0.05) as (bridge, _, server):
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.get_running_loop().sock_sendall(server, REPLY)
        bridge.retire()
        await bridge.until_finished()


async def test_a_reset_behind_the_clients_last_bytes_closes_the_servers_side(socket_dir):
    loop, heard = asyncio.get_running_loop(), b""
    async with bridged(socket_dir, PATIENCE_S) as (_, client, server):
        await loop.sock_sendall(server, b"read, unread")
        await loop.sock_recv(client, 4)
        client.send(b"last")
        client.close()
        while chunk := await loop.sock_recv(server, 4096):
            heard += chunk
    assert heard == b"last"
