"""Records what the relay makes of a worker's bytes, and what h11 alone makes of them."""

from dataclasses import dataclass, field

import h11

from proxy.relay.attempt import Attempt
from proxy.relay.chunks import frame
from proxy.relay.response_head import Head
from proxy.relay.response_reader import ResponseReader

CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass
class Recorder:
    heads: list = field(default_factory=list)
    body: bytes = b""
    ending: list | str | None = None
    """The trailers, or "break"."""
    written: bytes = field(default=b"", compare=False)
    """The chunks that a client would get."""

    def on_read(self, parts):
        self.heads += parts.heads
        for payload in parts.payloads:
            self.body += payload
            self.written += frame(payload)
        if parts.broken:
            self.ending = "break"
        elif parts.trailers is not None:
            self.ending = list(parts.trailers)

    def on_chunk(self, chunk, payload):
        self.written += chunk
        self.body += payload

    def on_fault(self, error):
        raise error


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


def deliver(attempt, data):
    """As the event loop does after a read."""
    attempt.get_buffer(-1)[: len(data)] = data
    attempt.buffer_updated(len(data))


def by_attempt(reads, method="POST", upgrade=False):
    recorded = Recorder()
    attempt = Attempt(recorded, ResponseReader(method, upgrade))
    attempt.send_chunks_to(recorded.on_chunk)
    for data in filter(None, reads):
        if recorded.ending is None:
            deliver(attempt, data)
    if recorded.ending is None:
        attempt.eof_received()
    relayed = by_h11(CHUNKED_HEAD + recorded.written + b"0\r\n\r\n")
    assert (relayed.body, relayed.ending) == (recorded.body, []), "the client got other bytes"
    return recorded
