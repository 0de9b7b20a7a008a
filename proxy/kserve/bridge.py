"""Accepts gRPC connections on the keeper's sockets, and passes their bytes to and from grpcio.

grpcio cannot take a socket that is open already, and it cannot send clients away without failing some calls:
from the moment that it begins to stop, it cancels each call that crosses its GOAWAY (grpc/grpc#41785), and
resets the connections that it has yet to greet. So we send the GOAWAY, while grpcio goes on serving.
"""

import asyncio
import resource
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import unquote

from proxy.runtime.tasks import Changes, first, forever

_HEADER_BYTES = 9
_HEADERS, _GOAWAY, _CONTINUATION = 0x1, 0x7, 0x9
_END_HEADERS = 0x4

GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
"""With the highest stream id and no error, so calls that cross it are still served (RFC 9113, 6.8)."""
_CHUNK_BYTES = 64 * 1024
_CHUNKS_AT_ONCE = 4
_DESCRIPTORS_EACH = 3  # the client's, and both ends of the connection to grpcio
_SHORTAGE_S = 0.25
_LINGER_S = 1


class Frames:
    """Finds the place for a GOAWAY among the HTTP/2 frames that the server sends to one client. No I/O."""

    def __init__(self) -> None:
        self._header = b""
        self._payload_left = 0
        # The server's SETTINGS must come first (3.4), and nothing may split a block of headers (4.3).
        self._may_follow = False
        self._wants_goaway = self._has_goaway = False

    def go_away(self) -> bytes:
        """The GOAWAY, if it can be sent now. Otherwise a later `pass_on` includes it."""
        self._wants_goaway = True
        return self.pass_on(b"")

    def pass_on(self, chunk: bytes) -> bytes:
        """What to send for a chunk of the server's."""
        at = 0
        # A second GOAWAY must not name a higher stream than the first, so the server's own ends the search.
        while not self._has_goaway:
            if self._wants_goaway and self._may_follow and not self._header and not self._payload_left:
                self._has_goaway = True
                return chunk[:at] + GOAWAY + chunk[at:]
            if at == len(chunk):
                break
            at += self._skip_payload(len(chunk) - at) or self._read_header(chunk, at)
        return chunk

    def _skip_payload(self, available: int) -> int:
        count = min(self._payload_left, available)
        self._payload_left -= count
        return count

    def _read_header(self, chunk: bytes, at: int) -> int:
        part = chunk[at : at + _HEADER_BYTES - len(self._header)]
        self._header += part
        if len(self._header) == _HEADER_BYTES:
            header, self._header = self._header, b""
            kind, flags = header[3:5]
            self._payload_left = int.from_bytes(header[:3])
            self._may_follow = kind not in (_HEADERS, _CONTINUATION) or bool(flags & _END_HEADERS)
            self._has_goaway = kind == _GOAWAY
        return len(part)


def peer_of(context: Any) -> str:
    """The client's host, or `unix`. It ends the name of the socket from which we reach grpcio."""
    return unquote(context.peer()).rpartition("/")[2]


class Bridge:
    def __init__(self, ports: list[socket.socket], server_path: str, send_timeout_s: float) -> None:
        self._ports = ports
        self._server_path = server_path
        self._send_timeout_s = send_timeout_s
        # Idle HTTP connections can take half of the descriptors, and requests need the rest.
        self._room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 // _DESCRIPTORS_EACH
        self._accepting: set[asyncio.Task[None]] = set()
        self._open: set[asyncio.Task[None]] = set()
        self._changes = Changes()
        self._retired = asyncio.Event()

    def accept(self) -> None:
        for listening in self._ports:
            listening.setblocking(False)
            self._start(self._accept_on(listening), self._accepting, "gRPC port")

    def retire(self) -> None:
        """Leaves new connections to the next relay, and tells each client to make one for its next call."""
        self._retired.set()
        for task in self._accepting:
            task.cancel()

    async def until_finished(self) -> None:
        await self._changes.until(lambda: not self._open and not self._accepting)

    async def close(self) -> None:
        for task in self._accepting | self._open:
            task.cancel()
        await self.until_finished()

    def _start(
        self, work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]], name: str
    ) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            self._changes.announce()

        task = asyncio.get_running_loop().create_task(work, name=name)
        tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def _accept_on(self, listening: socket.socket) -> NoReturn:
        while True:
            # A cancel of `sock_accept` could lose a connection that it had just taken.
            readable = asyncio.Event()
            await _read_until(readable, listening, readable.set)
            try:
                while True:
                    self._take_in(*listening.accept())
                    await asyncio.sleep(0)
            except BlockingIOError:
                pass
            except OSError:
                await asyncio.sleep(_SHORTAGE_S)

    def _take_in(self, client: socket.socket, name: Any) -> None:
        if len(self._open) >= self._room:
            client.close()
            return
        peer = name[0].removeprefix("::ffff:") if isinstance(name, tuple) else "unix"
        task = self._start(self._carry(client, peer), self._open, "gRPC connection")
        task.add_done_callback(lambda _: client.close())  # even if it is cancelled before it begins

    async def _carry(self, client: socket.socket, peer: str) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
            client.setblocking(False)
            if client.family != socket.AF_UNIX:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.setblocking(False)
            server.bind(f"\0{secrets.token_hex(8)}/{peer}")
            server.connect(self._server_path)
            await _Connection(client, server, self._send_timeout_s).run(self._retired)


class _Connection:
    def __init__(self, client: socket.socket, server: socket.socket, send_timeout_s: float) -> None:
        self._client = client
        self._frames = Frames()
        self._requests = _Pipe(client, server, send_timeout_s)
        self._replies = _Pipe(server, client, send_timeout_s, self._frames.pass_on)

    async def run(self, retired: asyncio.Event) -> None:
        await first(self._pass_requests(), self._pass_replies(), self._send_away(retired))

    async def _pass_requests(self) -> None:
        with suppress(OSError):
            while not self._requests.has_ended:
                # If grpcio has closed its end, its last replies may still be on their way.
                with suppress(ConnectionError):
                    await self._requests.run()

    async def _pass_replies(self) -> None:
        with suppress(OSError):
            await self._replies.run()
            # A close with bytes unread is a reset, which could overtake the last reply.
            self._client.shutdown(socket.SHUT_WR)
            await asyncio.sleep(_LINGER_S)

    async def _send_away(self, retired: asyncio.Event) -> NoReturn:
        await retired.wait()
        self._replies.put(self._frames.go_away())
        await forever()


class _Pipe:
    """One direction of a connection. It holds at most one chunk.

    A chunk that the target takes at once wakes no task, which would about double what we add to its cost.
    """

    def __init__(
        self,
        source: socket.socket,
        target: socket.socket,
        send_timeout_s: float,
        edit: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._source, self._target = source, target
        self._send_timeout_s = send_timeout_s
        self._edit = edit
        self._unsent = b""
        self._paused = asyncio.Event()
        self.has_ended = False

    def put(self, data: bytes) -> None:
        """It goes after all that has been read so far."""
        self._unsent += data
        self._paused.set()

    async def run(self) -> None:
        """Returns at the source's end. Raises `OSError` if the target fails, or is too slow."""
        while not self.has_ended:
            await _read_until(self._paused, self._source, self._pass_chunks)
            # While this waits, we would not see grpcio give up on a client that reads nothing.
            async with asyncio.timeout(self._send_timeout_s):
                while self._unsent:
                    data, self._unsent = self._unsent, b""
                    await asyncio.get_running_loop().sock_sendall(self._target, data)
            self._paused.clear()

    def _pass_chunks(self) -> None:
        # When the source is reset, uvloop calls once more and never again, though bytes may be left.
        # So we either read until there are none, or have `run` ask anew.
        with suppress(BlockingIOError):
            for _ in range(_CHUNKS_AT_ONCE):
                if not self._paused.is_set():
                    self._pass_chunk()
            self._paused.set()

    def _pass_chunk(self) -> None:
        try:
            chunk = self._edit(self._source.recv(_CHUNK_BYTES))
        except BlockingIOError:
            raise
        except OSError:
            chunk = b""
        try:
            sent = self._target.send(chunk)
        except OSError:  # `run` tries again
            sent = 0
        self.has_ended = not chunk
        if self.has_ended or sent < len(chunk):
            self.put(chunk[sent:])


async def _read_until(done: asyncio.Event, source: socket.socket, on_readable: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(source, on_readable)
    try:
        await done.wait()
    finally:
        loop.remove_reader(source)
