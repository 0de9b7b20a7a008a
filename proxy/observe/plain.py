"""Reads an answer that is one JSON document."""

import re
from collections.abc import Sequence

from proxy.observe.decoding import ANY_JSON, MalformedError, OversizedError, decode
from proxy.observe.dialects import READERS, clues_in
from proxy.observe.reader import Reader, read_error
from proxy.observe.rules import BAD_EVENT, FINISH_MISSING, PROXY_ERROR_PAGE, VECTOR_INVALID
from proxy.observe.vectors import INVALID_START

MAX_BODY_BYTES = 16 * 1024 * 1024
GATEWAY_STATUSES = (502, 503, 504)
_PAGE_START_BYTES = 1024
PAGE_TAG = re.compile(rb"<(?i:!doctype html|html|head|body|title|h1)[\s>]")
# An XML declaration or a comment may come first. An error in XML, such as an object store's, is no page.
_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?=<).*?" + PAGE_TAG.pattern, re.DOTALL)


def is_page(body: bytes | bytearray) -> bool:
    """Whether it is HTML, which no model server writes."""
    return bool(_PAGE.match(body, 0, _PAGE_START_BYTES))


class PlainBody:
    """Collects a body that is not a stream, to read it at its end."""

    __slots__ = ("_body", "reader")

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._body: bytearray | None = bytearray()

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> None:
        for data in payloads:
            if self._body is None:
                return
            if len(self._body) + len(data) <= MAX_BODY_BYTES and self.reader.allowance.take(len(data)):
                self._body += data
            else:
                self.reader.allowance.give_back(len(self._body))
                self._body, self.reader.findings.skipped_events = None, True

    def end(self, *, clean: bool, saved: bool) -> None:
        body, self._body = self._body, None
        if clean and body is not None:
            self._read(bytes(body))

    def _read(self, body: bytes) -> None:
        reader = self.reader
        if not body or body.isspace():
            if reader.dialect:
                reader.findings.fire(BAD_EVENT, "The body is empty.")
            return
        if reader.asked.any_dialect and (clues := clues_in(body)):
            reader = self.reader = READERS[clues.dialect](reader.asked, reader.findings, reader.allowance)
            reader.check_error(clues, body)
        if reader.dialect is None and INVALID_START.search(body):
            reader.findings.fire(VECTOR_INVALID)
        try:
            if reader.dialect is None and body.lstrip().startswith(b"{"):
                decode(ANY_JSON, body)  # a body that was cut has no clues to its dialect
            reader.whole(body)
        except OversizedError:
            reader.findings.skipped_events = True
            return
        except MalformedError as malformed:
            reader.findings.fire(BAD_EVENT)
            if malformed.cut_short:
                reader.findings.fire(FINISH_MISSING, "The body ends before its JSON does.")
            return
        if not (reader.error or reader.aborted):
            reader.end(streamed=False, saw_done=False)


class ErrorBody(PlainBody):
    """The body of a status of 400 or more. Only the error's type and code are of use."""

    __slots__ = ()

    def _read(self, body: bytes) -> None:
        self.reader.error = read_error(body) if body else None


class GatewayErrorBody(ErrorBody):
    """The body of a status that a proxy gives too. Its start tells who wrote it, even if the rest is lost."""

    __slots__ = ()

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> None:
        super().feed(payloads, times)
        if self._body and is_page(self._body):
            self.reader.findings.fire(PROXY_ERROR_PAGE)
