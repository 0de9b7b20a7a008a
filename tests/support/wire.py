"""Builders of exact HTTP/1 bytes, and socket helpers."""

import contextlib
import socket
import struct

LAST_CHUNK = b"0\r\n\r\n"
JSON = ("Content-Type", "application/json")
SSE = ("Content-Type", "text/event-stream; charset=utf-8")
CHUNKED = ("Transfer-Encoding", "chunked")


def head(first_line, headers):
    """Text is Latin-1 here, so that a header can hold any byte."""
    lines = [first_line, *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


def request_head(method, target, headers=(), version="1.1"):
    return head(f"{method} {target} HTTP/{version}", [("Host", "localhost"), *headers])


def get(target="/v1/other", headers=(), version="1.1"):
    return request_head("GET", target, headers, version)


def post(target="/v1/other", body=b"{}", headers=(), version="1.1", content_type="application/json"):
    typed = [] if content_type is None else [("Content-Type", content_type)]
    return request_head("POST", target, [*typed, ("Content-Length", len(body)), *headers], version) + body


def response_head(headers=(), status="200 OK"):
    return head(f"HTTP/1.1 {status}", headers)


def response(body=b"{}", headers=(JSON,), status="200 OK"):
    return response_head([*headers, ("Content-Length", len(body))], status) + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def chunked(pieces):
    return b"".join(map(chunk, pieces)) + LAST_CHUNK


STREAM_HEAD = response_head([SSE, CHUNKED])


class HasHeaders:
    """`headers` is a list of (name, value) in the order and case of the wire."""

    headers = ()

    def take_headers(self, event):
        pairs = event.headers.raw_items()
        self.headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in pairs]

    def values(self, name):
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def header(self, name):
        """The value of a header that may appear only once, or None."""
        values = self.values(name)
        assert len(values) <= 1, f"{name} is repeated: {values}"
        return values[0] if values else None

    def headers_without(self, *names):
        return [(key, value) for key, value in self.headers if key.lower() not in names]


def socket_address(address):
    """The family and address of "host:port" or "unix:PATH"."""
    if address.startswith("unix:"):
        return socket.AF_UNIX, address.removeprefix("unix:")
    host, _, port = address.rpartition(":")
    return socket.AF_INET, (host, int(port))


def reset_on_close(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@contextlib.contextmanager
def reserved_address():
    """It refuses connections until a server listens on it, and no other program is given its port."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
