"""A worker on raw sockets that sends exactly what a test tells it to."""

import asyncio
import contextlib
import json
import socket
from pathlib import Path

import h11

from proxy.worker.probes import USER_AGENT
from tests.support import wire
from tests.support.streams import MODEL
from tests.support.waiting import until, within

FLOOD_LIMIT = 32 * 2**20


def flood_event(number):
    return b'data: {"n": %d, "pad": "%b"}\n\n' % (number, b"x" * 8000)


class Call(asyncio.Protocol, wire.HasHeaders):
    """One request to the worker. `raw` is every byte received; h11 only finds the request in it.

    A connection that is used again belongs to the next Call from then on, and counts as closed for this one.
    """

    def __init__(self, worker):
        self.raw = bytearray()
        self.body = bytearray()
        self.method = self.target = self.version = None
        self.closed_at = None
        self._worker = worker
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=2**24)
        self._request_size = None
        self._announced = False
        self._blocked = False
        self._sent = []
        self.is_reused = False

    def connection_made(self, transport):
        self.transport = transport
        transport.set_write_buffer_limits(0)
        # A fixed, small kernel buffer, so that a flood blocks soon.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        self._worker.connections.append(self)

    def data_received(self, data):
        if self.is_answered:
            self._hand_on(data)
            return
        self.raw += data
        if self._request_size is None:
            self._parser.receive_data(data)
            self._parse()

    def _hand_on(self, data):
        following = Call(self._worker)
        following.is_reused = True
        self.transport.set_protocol(following)
        following.connection_made(self.transport)
        self.connection_lost(None)
        following.data_received(data)

    @property
    def is_answered(self):
        """Whether the whole request has come, and a whole answer has been sent."""
        if self._request_size is None or not self._sent:
            return False
        reader = h11.Connection(h11.CLIENT, max_incomplete_event_size=2**24)
        reader.send(h11.Request(method=self.method, target="/", headers=[("Host", "h")]))
        reader.receive_data(b"".join(self._sent))
        with contextlib.suppress(h11.RemoteProtocolError):
            while isinstance(event := reader.next_event(), h11.Event):
                if isinstance(event, h11.EndOfMessage):
                    return True
        return False

    def _parse(self):
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self.method, self.target = event.method.decode(), event.target.decode()
                self.version = event.http_version.decode()
                self.take_headers(event)
                if not self._worker.reads_bodies and self.method == "POST":
                    self.transport.pause_reading()
                    self._announce()
            elif isinstance(event, h11.Data):
                self.body += event.data
            else:
                self._request_size = len(self.raw) - len(self._parser.trailing_data[0])
                self._announce()
                return

    def _announce(self):
        if not self._announced:
            self._announced = True
            self._worker.dispatch(self)

    def eof_received(self):
        # Like uvicorn, take a FIN for the end of the call.
        self.transport.abort()

    def connection_lost(self, error):
        self.closed_at = asyncio.get_running_loop().time()

    def pause_writing(self):
        self._blocked = True

    def resume_writing(self):
        self._blocked = False

    @property
    def closed(self):
        return self.closed_at is not None

    @property
    def after_request(self):
        """What arrived behind the request: tunnelled bytes, or smuggled ones."""
        return bytes(self.raw[self._request_size :])

    def send(self, *pieces):
        if not (self.closed or self.transport.is_closing()):
            self._sent += pieces
            self.transport.write(b"".join(pieces))

    async def send_apart(self, pieces):
        """Lets the loop turn after each piece, so that an in-process tailrace reads each by itself."""
        for piece in pieces:
            self.send(piece)
            for _ in range(3):
                await asyncio.sleep(0)

    async def flood(self, frame=wire.chunk):
        """Sends events until the peer has taken nothing for a while. Returns them, without framing."""
        events, size = [], 0
        while await within(0.05, lambda: not self._blocked) and not self.transport.is_closing():
            events.append(flood_event(len(events)))
            self.send(frame(events[-1]))
            size += len(events[-1])
            assert size < FLOOD_LIMIT, "the worker's connection was never paused"
        return b"".join(events)

    def close(self):
        """A FIN, after all that was sent."""
        if not self.closed:
            self.transport.close()

    def reset(self):
        wire.reset_on_close(self.transport.get_extra_info("socket"))
        self.transport.abort()

    async def wait_closed(self):
        await until(lambda: self.closed, "the worker's connection to close")


class FakeWorker:
    """Listens on `path`, or on a loopback port without one.

    A test takes each request with `await worker.next_call()` and answers it by hand, or sets `script`:
    bytes to send, or a coroutine function that is given the Call. `probes` holds scripts for GET paths
    that tailrace asks by itself; those stay out of `calls`. tailrace's other probes get `other_probes`.
    """

    def __init__(self, path=None):
        models = {"object": "list", "data": [{"id": MODEL, "object": "model"}]}
        self.probes = {
            "/health": wire.response(b"", ()),
            "/health_generate": wire.response(b"", ()),
            "/v1/models": wire.response(json.dumps(models).encode()),
        }
        self.other_probes = wire.response(status="404 Not Found")
        self.script = None
        self.reads_bodies = True
        self.connections = []
        self.calls = []
        self._path = path
        self._port = 0
        self._taken = 0
        self._scripts = []

    async def __aenter__(self):
        await self.listen()
        return self

    async def __aexit__(self, *_):
        self.stop_listening()
        for task in self._scripts:
            task.cancel()
        for call in self.connections:
            call.transport.abort()
        results = await asyncio.gather(*self._scripts, return_exceptions=True)
        await until(lambda: all(call.closed for call in self.connections), "the worker's sockets to close")
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def listen(self):
        loop = asyncio.get_running_loop()
        if self._path:
            self._server = await loop.create_unix_server(lambda: Call(self), self._path, backlog=1024)
        else:
            self._server = await loop.create_server(lambda: Call(self), "127.0.0.1", self._port, backlog=1024)
            self._port = self._server.sockets[0].getsockname()[1]

    def stop_listening(self):
        """As real servers do, it also closes the connections that are between two requests."""
        self._server.close()
        for call in self.connections:
            if not call.closed and call.is_answered:
                call.close()
        if self._path:
            Path(self._path).unlink(missing_ok=True)

    @property
    def url(self):
        return f"unix:{self._path}" if self._path else f"http://127.0.0.1:{self._port}"

    def dispatch(self, call):
        script = self.probes.get(call.target) if call.method == "GET" else None
        if script is None and call.header("User-Agent") == USER_AGENT:
            script = self.probes.get(call.target.partition("?")[0], self.other_probes)
        if script is None:
            self.calls.append(call)
            script = self.script
        if isinstance(script, bytes):
            call.send(script)
        elif script is not None:
            self._scripts.append(asyncio.create_task(script(call), name="fake worker script"))

    async def next_call(self):
        await until(lambda: len(self.calls) > self._taken, "a request to reach the worker")
        self._taken += 1
        return self.calls[self._taken - 1]

    def skip_calls(self):
        """Makes `next_call` wait for one that has not arrived yet."""
        self._taken = len(self.calls)

    def saw(self, text):
        """Whether these bytes arrived on any connection, even in half a request."""
        return any(text in call.raw for call in self.connections)
