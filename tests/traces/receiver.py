"""An OTLP/HTTP collector on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _plain(value):
    kind = value.WhichOneof("value")
    return (
        [_plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def attributes(holder):
    return {pair.key: _plain(pair.value) for pair in holder.attributes}


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.raw = b""
        self.resources = []
        self.spans = []
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), name="collector")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.raw += body
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resources.append(attributes(group.resource))
            self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
