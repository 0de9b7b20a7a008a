"""A worker process that starts at once, since it needs only the standard library.

    python stub_worker.py (--uds PATH | --port N) [--start-delay S] [--pace S]

It serves /health, /health_generate, /v1/models, /v1/chat/completions and /v1/completions. An answer
has `max_tokens` tokens (default 4), `pace` seconds apart. A request's own `pace` field overrides that.

POST /stub/hang (or SIGUSR1)    no more output; /health stays green and /health_generate times out
POST /stub/wake                 undoes hang and sick
POST /stub/sick                 /health answers 503
POST /stub/cut (or SIGUSR2)     drops the connection of every answer in progress
POST /stub/exit?status=N        exits at once
POST /stub/pace?s=S             sets the pace
GET  /stub/state                its pid, and the number of answers in progress
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

COMMAND = [sys.executable, "-S", __file__]
MODEL = "stub"


class Engine:
    def __init__(self, pace_s):
        self.pace_s = pace_s
        self.hung = self.sick = False
        self.answering = set()

    def hang(self, *_):
        self.hung = True

    def cut(self, *_):
        for connection in list(self.answering):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def runs_within(self, timeout_s):
        deadline = time.monotonic() + timeout_s
        while self.hung and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.hung

    def tokens(self, count, pace_s):
        for index in range(count):
            time.sleep(self.pace_s if pace_s is None else pace_s)
            self.runs_within(float("inf"))
            yield f" t{index}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        engine, url = self.server.engine, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/health":
            self.answer(503 if engine.sick else 200, {})
        elif url.path == "/health_generate":
            if engine.runs_within(float(query.get("timeout_s", 1))):
                self.answer(200, {"status": "healthy"})
            else:
                self.answer(503, {"status": "unhealthy", "reason": "probe_timeout"})
        elif url.path == "/v1/models":
            self.answer(200, {"object": "list", "data": [{"id": MODEL, "object": "model"}]})
        elif url.path in ("/v1/chat/completions", "/v1/completions"):
            engine.answering.add(self.connection)
            try:
                self.generate(json.loads(body), chat="chat" in url.path)
            finally:
                engine.answering.discard(self.connection)
        elif url.path.startswith("/stub/"):
            self.control(url.path.removeprefix("/stub/"), query)
        else:
            self.answer(404, {"detail": "Not Found"})

    def do_POST(self):
        self.do_GET()

    def control(self, action, query):
        engine = self.server.engine
        if action == "hang":
            engine.hang()
        elif action == "wake":
            engine.hung = engine.sick = False
        elif action == "sick":
            engine.sick = True
        elif action == "cut":
            engine.cut()
        elif action == "pace":
            engine.pace_s = float(query["s"])
        self.answer(200, {"pid": os.getpid(), "answering": len(engine.answering)})
        if action == "exit":
            os._exit(int(query.get("status", 0)))

    def generate(self, asked, chat):
        count = asked.get("max_tokens") or 4
        tokens = self.server.engine.tokens(count, asked.get("pace"))
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        streams = asked.get("stream")
        kind = ("chat.completion.chunk" if streams else "chat.completion") if chat else "text_completion"
        head = {"id": "cmpl-stub", "object": kind, "created": 1, "model": MODEL}

        def piece(text, finish_reason=None):
            message = {"delta" if streams else "message": {"role": "assistant", "content": text}}
            choice = {"index": 0, **(message if chat else {"text": text}), "finish_reason": finish_reason}
            return head | {"choices": [choice]}

        if not streams:
            self.answer(200, piece("".join(tokens), "length") | {"usage": usage})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number, token in enumerate(tokens, 1):
            self.event(json.dumps(piece(token, "length" if number == count else None)))
        if (asked.get("stream_options") or {}).get("include_usage"):
            self.event(json.dumps(head | {"choices": [], "usage": usage}))
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--uds")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--start-delay", type=float, default=0)
    parser.add_argument("--pace", type=float, default=0)
    options = parser.parse_args()
    engine = Engine(options.pace)
    signal.signal(signal.SIGUSR1, engine.hang)
    signal.signal(signal.SIGUSR2, engine.cut)
    time.sleep(options.start_delay)
    Server.address_family = socket.AF_UNIX if options.uds else socket.AF_INET
    Handler.disable_nagle_algorithm = not options.uds
    # Like vLLM, it fails on a stale socket file and leaves its own behind.
    server = Server(options.uds or (options.host, options.port), Handler)
    server.engine = engine
    print("stub worker listening", flush=True)
    server.serve_forever(0.05)


if __name__ == "__main__":
    main()
