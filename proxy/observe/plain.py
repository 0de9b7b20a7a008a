"""Reads an answer that is one JSON document."""

import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from proxy.observe.budget import Work
from proxy.observe.decoding import ANY_JSON, MalformedError, OversizedError, decode, decode_or_none, prepare
from proxy.observe.dialects import READERS, clues_in
from proxy.observe.reader import Reader, Usage, follow, read_error, tokens_in
from proxy.observe.rules import BAD_EVENT, FINISH_MISSING, PROXY_ERROR_PAGE, VECTOR_INVALID

MAX_BODY_BYTES = 16 * 1024 * 1024
GATEWAY_STATUSES = (502, 503, 504)
_PAGE_START_BYTES = 1024
PAGE_TAG = re.compile(rb"<(?i:!doctype html|html|head|body|title|h1)[\s>]")
# An XML declaration or a comment may come first. An error in XML, such as an object store's, is no page.
_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?=<).*?" + PAGE_TAG.pattern, re.DOTALL)
# A NaN spreads through the whole vector, so its first number tells. JSON writers turn it into null.
_INVALID_START = re.compile(rb'"embedding"\s{0,8}:\s{0,8}\[\s{0,64}(?:null|NaN)')
_ID_AT_START = re.compile(rb'\{"id": ?"([ !#-\[\]-~]{1,256})"')
# In a string, such as a document that is ranked, these quotes would be escaped.
_USAGE = re.compile(rb'"usage"\s{0,8}:\s{0,8}(\{(?:[^{}]{1,256}+|\{[^{}]{0,256}+\}){1,7}+\})')
_OVERLAP_BYTES = 2048
_USAGE_FIELDS = msgspec.json.Decoder(Usage)


def is_page(body: bytes | bytearray) -> bool:
    """Whether it is HTML, which no model server writes."""
    return bool(_PAGE.match(body, 0, _PAGE_START_BYTES))


class Vectors:
    """Looks through embeddings or scores as they pass, and keeps none of them."""

    __slots__ = ("_id", "_is_invalid", "_tail", "_usage")

    def __init__(self) -> None:
        self._tail = b""
        self._id: str | None = None
        self._is_invalid = False
        self._usage: Usage | None = None

    def add(self, payloads: Sequence[bytes]) -> None:
        window = b"".join((self._tail, *payloads))
        if len(self._tail) < _OVERLAP_BYTES and (given := _ID_AT_START.match(window)):
            self._id = given[1].decode()
        self._tail = window[-_OVERLAP_BYTES:]
        self._is_invalid = self._is_invalid or bool(_INVALID_START.search(window))
        # The first, since a ranking has its own before whatever it repeats of the request.
        if self._usage is None and (usage := _USAGE.search(window)):
            self._usage = decode_or_none(_USAGE_FIELDS, usage[1])

    def tell(self, reader: Reader) -> None:
        reader.note_id(self._id)
        if self._is_invalid:
            reader.findings.fire(VECTOR_INVALID)
        if usage := self._usage:
            # Some rankings give only the total.
            reader.input_tokens = tokens_in(usage.prompt_tokens, usage.input_tokens, usage.total_tokens)
            if reader.input_tokens is not None:
                reader.output_tokens = tokens_in(usage.completion_tokens, usage.output_tokens, 0)


class VectorsBody:
    """An answer that is read as it passes, whatever its size."""

    __slots__ = ("_vectors", "reader")

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._vectors = Vectors()

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> Work[None]:
        self._vectors.add(payloads)
        self._vectors.tell(self.reader)
        yield 0

    def end(self, *, clean: bool, saved: bool) -> Work[None]:
        """Nothing can be missing from it."""
        yield 0


class PlainBody:
    """Collects a body that is not a stream, to read it at its end."""

    __slots__ = ("_body", "_vectors", "reader")

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._body: bytearray | None = bytearray()
        self._vectors = Vectors() if reader.asked.any_dialect else None
        """For when the answer turns out to be of no dialect, or too large to tell."""

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> Work[None]:
        if self._vectors:
            self._vectors.add(payloads)
        for data in payloads:
            if self._body is None:
                break
            if len(self._body) + len(data) <= MAX_BODY_BYTES and self.reader.allowance.take(len(data)):
                self._body += data
            else:
                self.reader.allowance.give_back(len(self._body))
                self._body, self.reader.findings.skipped_events = None, True
        yield 0

    def end(self, *, clean: bool, saved: bool) -> Work[None]:
        body, self._body = self._body, None
        if clean:
            yield from self._read(None if body is None else bytes(body))

    def _read(self, body: bytes | None) -> Work[None]:
        findings = self.reader.findings
        try:
            if body and not body.isspace():
                yield from self._read_json(body)
            elif body is not None and self.reader.dialect:
                findings.fire(BAD_EVENT, "The body is empty.")
        except OversizedError:
            findings.skipped_events = True
        except MalformedError as malformed:
            findings.fire(BAD_EVENT)
            if malformed.cut_short:
                findings.fire(FINISH_MISSING, "The body ends before its JSON does.")
        if self._vectors and self.reader.dialect is None:
            self._vectors.tell(self.reader)

    def _read_json(self, body: bytes) -> Work[None]:
        reader, data = self.reader, (yield from prepare(body))
        if reader.asked.any_dialect:
            clues = clues_in(data)
            yield len(data)
            if clues:
                reader = self.reader = READERS[clues.dialect](reader.asked, reader.findings, reader.allowance)
                reader.check_error(clues, data)
            elif body.lstrip().startswith(b"{"):
                decode(ANY_JSON, data)  # a body that was cut has no clues to its dialect
            yield len(data)
        yield from follow(reader.whole(data))
        if not (reader.error or reader.aborted):
            reader.end(streamed=False, saw_done=False)


class ErrorBody(PlainBody):
    """The body of a status of 400 or more. Only the error's type and code are of use."""

    __slots__ = ()

    def _read(self, body: bytes | None) -> Work[None]:
        with suppress(OversizedError):
            self.reader.error = read_error((yield from prepare(body))) if body else None


class GatewayErrorBody(ErrorBody):
    """The body of a status that a proxy gives too. Its start tells who wrote it, even if the rest is lost."""

    __slots__ = ()

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> Work[None]:
        yield from super().feed(payloads, times)
        if self._body and is_page(self._body):
            self.reader.findings.fire(PROXY_ERROR_PAGE)
