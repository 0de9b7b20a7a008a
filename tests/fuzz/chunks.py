"""Fuzz target: the shortcuts for chunks and heads, against h11 alone.

An input is a byte that picks the request, and the worker's bytes. A `|` in those ends a read.
"""

from dataclasses import dataclass, field

import h11

from proxy.relay.response_head import Head
from proxy.relay.response_reader import ResponseReader
from proxy.relay.upstream import Upstream, frame
from tests.fuzz.splits import at_random, rng_for

# Too short for the limits on a head's size and on interim heads, which are ours and not h11's.
MAX_INPUT_BYTES = 1200
REQUESTS = [("POST", False), ("GET", False), ("HEAD", False), ("GET", True)]
HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
TOKENS = [b"|", b"\r\n", b"\r\n\r\n", b"\n\n", b"0\r\n\r\n", b"1\r\nx\r\n", b";a=b", b"content-length: 3\r\n"]
SEEDS = [
    b"\0" + HEAD + b"|1\r\na\r\n|2\r\nbc\r\n|10\r\n0123456789abcdef\r\n|0\r\n\r\n",
    b"\0" + HEAD + b"A\r\n01|1\r\nx\r\n|89\r\n1|\r|\na\r|\n|0\r\n|\r\n",
    b"\0" + HEAD + b"|1;a=b\r\na\r\n|01\r\nb\r\n|0\r\nx-sum: 1\r\n\r\n",
    b"\0" + HEAD + b"|1\r\na\r\n|1\r\nbXY|0\r\n\r\n",
    b"\0" + HEAD + b"|7\r\nab|0\r\n\r\n|\r\n",
    b"\0" + HEAD.replace(b"\r\n", b"\n") + b"1\r\na\r\n|0\r\n\r\n",
    b"\0HTTP/1.1 100 Continue\r\n\r\n|" + HEAD + b"1\r\na\r\n0\r\n\r\n",
    b"\0HTTP/1.1 200 OK\r\nx: chunked\r\ncontent-length: 6\r\n\r\n|1\r\na\r\n",
    b"\0" + HEAD.replace(b"200", b"204") + b"|1\r\na\r\n",
    b"\1HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n|1\r\na\r\n",
    b"\2" + HEAD + b"|1\r\na\r\n",
    b"\3HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\n\r\nab|1\r\na\r\n",
]


@dataclass
class Received:
    heads: list = field(default_factory=list)
    body: bytes = b""
    ending: list | str | None = None
    """The trailers, or "break"."""
    written: bytes = field(default=b"", compare=False)

    def on_head(self, head):
        self.heads.append(head)

    def on_body(self, payload):
        self.body += payload
        self.written += frame(payload)

    def write_chunk(self, chunk):
        self.written += chunk

    def on_relayed(self, payloads, times):
        self.body += b"".join(payloads)

    def on_end(self, trailers):
        self.ending = list(trailers)

    def on_break(self):
        self.ending = "break"


def by_h11(data, method="POST", upgrade=False):
    connection, received = h11.Connection(h11.CLIENT), Received()
    headers = [("Host", "h"), ("Upgrade", "websocket")] if upgrade else [("Host", "h")]
    connection.send(h11.Request(method=method, target="/", headers=headers))
    connection.send(h11.EndOfMessage())
    connection.receive_data(data)
    connection.receive_data(b"")
    while received.ending is None:
        try:
            event = connection.next_event()
        except h11.RemoteProtocolError:
            event = None
        if isinstance(event, h11.Response | h11.InformationalResponse):
            received.on_head(Head.of(event))
        elif isinstance(event, h11.Data):
            received.body += event.data
        elif isinstance(event, h11.EndOfMessage):
            received.on_end(event.headers.raw_items())
        elif event is h11.PAUSED:
            received.body += connection.trailing_data[0]
            received.on_end([])
        else:
            received.on_break()
    return received


def by_upstream(reads, method, upgrade):
    received = Received()
    upstream = Upstream(received, ResponseReader(method, upgrade=upgrade))
    upstream.open_express_lane(received.write_chunk)
    for data in filter(None, reads):
        if received.ending is None:
            upstream.get_buffer(-1)[: len(data)] = data
            upstream.buffer_updated(len(data))
    if received.ending is None:
        upstream.eof_received()
    return received


def check(data):
    if not data:
        return
    request, reads = REQUESTS[data[0] % len(REQUESTS)], data[1:].split(b"|")
    whole = b"".join(reads)
    expected = by_h11(whole, *request)
    for split in ([whole], at_random(whole, rng_for(data)), reads):
        received = by_upstream(split, *request)
        assert received == expected, f"{split} gave {received}, but h11 gives {expected}"
    relayed = by_h11(HEAD + received.written + b"0\r\n\r\n")
    assert (relayed.body, relayed.ending) == (expected.body, []), "the client got other bytes"
