"""The captures, and the forms in which people save them."""

import csv
import http.client
import io
import re
from pathlib import Path
from types import SimpleNamespace

CAPTURES = Path(__file__).parents[1] / "captures"
CURL_18 = b"curl: (18) transfer closed with outstanding read data remaining\n"


def rows(table):
    return list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))


def summary(verdict):
    """As a row of expected.tsv has it."""
    return verdict["outcome"], ",".join(sorted(found["name"] for found in verdict["findings"])) or "-"


def chunked(*payloads):
    return b"".join(b"%x\r\n%s\r\n" % (len(payload), payload) for payload in (*payloads, b""))


def with_line_ends(data, line_end):
    return re.sub(rb"\r\n|\n", line_end, data)


class Capture:
    def __init__(self, name):
        self.raw = (CAPTURES / f"{name}.response").read_bytes()
        self.request = (CAPTURES / f"{name}.request").read_bytes()
        self.head = self.raw[: self.raw.index(b"\r\n\r\n") + 4]
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(self.raw)))
        response.begin()
        try:
            self.body = response.read()
        except http.client.IncompleteRead as cut:
            self.body = cut.partial
        self.curl = self.head + self.body
        head = re.sub(rb"(?i)transfer-encoding: chunked\r\n", b"", self.head)
        self.http2 = head.replace(b"HTTP/1.1 200 OK", b"HTTP/2 200 ") + self.body


CHAT = Capture("vllm-0.35.0/chat_stream")
PLAIN = Capture("vllm-0.35.0/chat_nonstream")
