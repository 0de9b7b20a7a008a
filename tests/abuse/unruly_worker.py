"""The stub worker, with more routes: python -m tests.abuse.unruly_worker SOCKET

POST /v1/completions   numbered events, 100 a second, until POST /v1/finish
POST /v1/upload        reads the body without keeping it, and says how long it was
POST /v1/bad/NAME      one of ANSWERS
"""

import itertools
import json
import random
import socket
import sys
import threading

from tests.support import stub_worker, wire

BLOCK_BYTES = 60_000
# A start, what repeats after it, and for how many blocks. Each stops, so that a missing limit fails a test.
ANSWERS = {
    "garbage": (b"", random.Random(1).randbytes(1000), 100),
    "endless_header": (b"HTTP/1.1 200 OK\r\nX: ", b"a", 100),
    "endless_head": (b"HTTP/1.1 200 OK\r\n", b"X: y\r\n", 100),
    "endless_100": (b"", b"HTTP/1.1 100 Continue\r\n\r\n", 10),
    "endless_103": (b"", b"HTTP/1.1 103 Early Hints\r\n\r\n", 10),
    "garbage_in_stream": (wire.STREAM_HEAD, b"\xff\x00\r\n", 100),
    "endless_size_line": (wire.STREAM_HEAD + b"1;", b"a", 100),
    "endless_trailers": (wire.STREAM_HEAD + b"0\r\n", b"X: y\r\n", 100),
    "endless_line": (wire.STREAM_HEAD + wire.chunk(b"data: "), wire.chunk(b"a" * 50_000), 6000),
    "tiny_chunks": (wire.STREAM_HEAD, wire.chunk(b"a"), 50),
    "tiny_events": (wire.STREAM_HEAD, wire.chunk(b"data: {}\n\n"), 50),
    "tiny_extended_chunks": (wire.STREAM_HEAD, b"1;x\r\na\r\n", 10),
}
FLOODS = ("endless_line", "tiny_chunks", "tiny_events", "tiny_extended_chunks")


class Handler(stub_worker.Handler):
    def do_POST(self):  # noqa: N802 - named by http.server
        if self.path not in ("/v1/completions", "/v1/upload", "/v1/finish") and "/bad/" not in self.path:
            self.do_GET()
            return
        length = int(self.headers["Content-Length"])
        read = sum(len(self.rfile.read(min(2**20, length - at))) for at in range(0, length, 2**20))
        if self.path == "/v1/completions":
            self.count_until(self.server.finish)
        elif "/bad/" in self.path:
            self.misbehave(self.path.rpartition("/")[2])
        else:
            if self.path == "/v1/finish":
                finish, self.server.finish = self.server.finish, threading.Event()
                finish.set()
            self.answer(200, {"bytes": read})

    def count_until(self, finish):
        self.wfile.write(wire.STREAM_HEAD)
        for number in itertools.count():
            reason = "stop" if finish.wait(0.01) else None
            self.event(json.dumps({"choices": [{"index": 0, "text": f" {number}", "finish_reason": reason}]}))
            if reason:
                break
        self.event("[DONE]")
        self.wfile.write(wire.LAST_CHUNK)

    def misbehave(self, name):
        start, unit, blocks = ANSWERS[name]
        self.wfile.write(start)
        for _ in range(blocks):
            self.wfile.write(unit * (BLOCK_BYTES // len(unit)))
        if name in FLOODS:
            self.wfile.write(wire.LAST_CHUNK)
        else:
            self.rfile.read()  # it stays open, so only tailrace can end the request


if __name__ == "__main__":
    stub_worker.Server.address_family = socket.AF_UNIX
    server = stub_worker.Server(sys.argv[1], Handler)
    server.engine, server.finish = stub_worker.Engine(0), threading.Event()
    server.serve_forever(0.05)
