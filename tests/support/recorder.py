"""Records what the relay makes of a worker's bytes, and what h11 alone makes of them."""

import asyncio
from dataclasses import dataclass, field

import h11

from proxy.relay.attempt import Attempt
from proxy.relay.framing import Head

CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass
class Recorder:
    """It stands in for an attempt's response, and for that one's sink and feed."""

    heads: list = field(default_factory=list)
    body: bytes = b""
    ending: list | str | None = None
    """The trailers, or "break"."""
    payloads: list = field(default_factory=list, compare=False)
    """Those that took the fast path."""
    times: list = field(default_factory=list, compare=False)
    outlet: object = field(default=None, compare=False)
    judges_later = could_end_here = True
    unread_bytes = 0
    feed = sink = property(lambda self: self)

    @property
    def is_whole(self):
        return isinstance(self.ending, list)

    def deliver(self, received):
        self.heads += received.heads
        self.write(b"".join(received.payloads))
        if received.trailers is not None:
            self.ending = list(received.trailers)

    def write(self, payload):
        self.body += payload

    def observe_batch(self): ...


def by_h11(data, method="POST", upgrade=False):
    connection, recorded = h11.Connection(h11.CLIENT), Recorder()
    headers = [("Host", "h"), ("Upgrade", "websocket")] if upgrade else [("Host", "h")]
    connection.send(h11.Request(method=method, target="/", headers=headers))
    connection.send(h11.EndOfMessage())
    connection.receive_data(data)
    connection.receive_data(b"")
    while recorded.ending is None:
        try:
            event = connection.next_event()
        except h11.RemoteProtocolError:
            event = None
        if isinstance(event, h11.Response | h11.InformationalResponse):
            recorded.heads.append(Head.of(event))
        elif isinstance(event, h11.Data):
            recorded.body += event.data
        elif isinstance(event, h11.EndOfMessage):
            recorded.ending = list(event.headers.raw_items())
        elif event is h11.PAUSED:
            recorded.body += connection.trailing_data[0]
            recorded.ending = []
        else:
            recorded.ending = "break"
    return recorded


def by_attempt(reads, method="POST", upgrade=False, *, recorded=None, stages=None, after_read=None):
    recorded = recorded or Recorder()

    async def relay():
        attempt = Attempt(method, websocket=upgrade)
        attempt.stages = stages
        relaying = asyncio.create_task(attempt.relay(recorded))
        await asyncio.sleep(0)
        for data in filter(None, reads):
            attempt.data_received(data)
            if after_read:
                after_read()
        attempt.eof_received()
        if await relaying == "lost":
            recorded.ending = "break"

    asyncio.run(relay())
    return recorded
