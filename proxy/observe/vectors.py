"""Looks through an answer's embeddings as they pass, and keeps none of them."""

import re
from collections.abc import Sequence

from proxy.observe.reader import Reader
from proxy.observe.rules import VECTOR_INVALID

# A NaN spreads through the whole vector, so its first number tells. JSON writers turn it into null.
INVALID_START = re.compile(rb'"embedding"\s{0,8}:\s{0,8}\[\s{0,64}(?:null|NaN)')
_OVERLAP_BYTES = 100
_ID_AT_START = re.compile(rb'\{"id": ?"([ !#-\[\]-~]{1,256})"')


class Vectors:
    __slots__ = ("_tail", "reader")

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._tail = b""

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> None:
        window = b"".join((self._tail, *payloads))
        if len(self._tail) < _OVERLAP_BYTES and (given := _ID_AT_START.match(window)):
            self.reader.response_id = given[1].decode()
        self._tail = window[-_OVERLAP_BYTES:]
        if INVALID_START.search(window):
            self.reader.findings.fire(VECTOR_INVALID)

    def end(self, *, clean: bool, saved: bool) -> None:
        """Nothing can be missing from it."""
