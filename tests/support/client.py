"""A client on a raw socket. It sends exact bytes, and reads only when asked, so it can stall."""

import asyncio
import json
import socket

import h11

from tests.support import wire
from tests.support.waiting import PATIENCE_S


class Response(wire.HasHeaders):
    """`ending` is None while more may come, then "complete", or "closed" or "reset" for a cut.

    A body that has no framing is "complete" at a FIN, as it would be for any real client.
    """

    def __init__(self, client, method):
        self.status = self.reason = self.ending = None
        self.interim = []
        self.body = b""
        self._client = client
        self._parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=2**24)
        # h11 reads a response only after a request, and a 101 only after an offer to upgrade.
        self._parser.send(h11.Request(method=method, target="/", headers=[("Host", "h"), ("Upgrade", "any")]))
        self._parser.send(h11.EndOfMessage())

    async def _step(self, read_size=2**16):
        event = self._parser.next_event()
        if event is h11.NEED_DATA:
            await self._feed(read_size)
        elif isinstance(event, h11.Data):
            self.body += event.data
        elif isinstance(event, h11.EndOfMessage) or event is h11.PAUSED:
            self.ending = "complete"
            self._client.unread = bytes(self._parser.trailing_data[0]) + self._client.unread
        elif isinstance(event, h11.Response) or event.status_code == 101:
            self.status, self.reason = event.status_code, event.reason.decode("latin-1")
            self.take_headers(event)
        else:
            self.interim.append(event.status_code)

    async def _feed(self, read_size):
        try:
            data = await self._client.receive(read_size)
        except ConnectionResetError:
            self.ending = "reset"
            return
        if data:
            self._parser.receive_data(data)
        elif self.status is None or self.values("Content-Length") or self.values("Transfer-Encoding"):
            self.ending = "closed"
        else:
            self.ending = "complete"

    async def read_head(self):
        while self.status is None and not self.ending:
            await self._step()
        assert self.status is not None, f"the connection was {self.ending} before any head"
        if self.status == 101:
            await self._step()
        return self

    async def read_body(self, size, read_size=2**16):
        """Reads until the body so far has at least `size` bytes, and returns all of it."""
        while len(self.body) < size and not self.ending:
            await self._step(read_size)
        return self.body

    async def read_to_end(self):
        while not self.ending:
            await self._step()
        return self

    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, sock):
        self.sock = sock
        self.received = bytearray()
        self.unread = b""
        self.patience_s = PATIENCE_S

    @classmethod
    async def connect(cls, address, receive_buffer=None):
        family, where = wire.socket_address(address)
        sock = socket.socket(family)
        try:
            if receive_buffer:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            if family == socket.AF_INET:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, where)
        except OSError:
            sock.close()
            raise
        return cls(sock)

    async def send(self, data):
        async with asyncio.timeout(PATIENCE_S):
            await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def receive(self, size=2**16):
        """Raw bytes; empty after a FIN."""
        if self.unread:
            data, self.unread = self.unread[:size], self.unread[size:]
            return data
        try:
            async with asyncio.timeout(self.patience_s):
                data = await asyncio.get_running_loop().sock_recv(self.sock, size)
        except TimeoutError:
            raise AssertionError(f"nothing came after {bytes(self.received[-300:])}") from None
        self.received += data
        return data

    async def receive_exactly(self, size):
        data = b""
        while len(data) < size:
            more = await self.receive(size - len(data))
            assert more, f"closed after {len(data)} of {size} bytes"
            data += more
        return data

    async def is_closed_by_peer(self):
        """Waits for what comes next: True for a FIN or a reset, False for more bytes."""
        try:
            return not await self.receive()
        except ConnectionResetError:
            return True

    def has_input(self):
        try:
            self.sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return bool(self.unread)
        return True

    async def read_head(self, method="GET"):
        return await Response(self, method).read_head()

    async def read_response(self, method="GET"):
        return await (await self.read_head(method)).read_to_end()

    async def ask(self, request):
        await self.send(request)
        return await self.read_response("HEAD" if request.startswith(b"HEAD ") else "GET")

    def fin(self):
        """A FIN even with unread input, where close() would send a reset."""
        self.sock.shutdown(socket.SHUT_WR)

    def reset(self):
        wire.reset_on_close(self.sock)
        self.sock.close()

    def close(self):
        self.sock.close()


async def fetch(address, request):
    """One request on a connection of its own."""
    client = await Client.connect(address)
    try:
        return await client.ask(request)
    finally:
        client.close()
