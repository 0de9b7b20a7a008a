"""A worker's response head, with all that the relay needs from it worked out once."""

from dataclasses import dataclass
from typing import Self

import h11

from proxy.relay import headers

_ID_PLACE = "\0"  # h11 lets no header hold this


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    chunked: bool
    has_length: bool
    event_stream: bool
    compressed: bool
    before_id: bytes
    after_id: bytes
    """The client's head stands around the request id, and lacks this hop's headers and the blank line."""

    @classmethod
    def of(cls, event: h11.InformationalResponse | h11.Response) -> Self:
        fields = event.headers.raw_items()
        # h11 has refused every other transfer coding.
        chunked = headers.value_of(fields, b"transfer-encoding") is not None
        first_line = b"HTTP/1.1 %d %b" % (event.status_code, event.reason)
        for_client = headers.serialize(first_line, headers.headers_for_client(fields, _ID_PLACE))
        before_id, _, after_id = for_client[:-2].rpartition(_ID_PLACE.encode())
        return cls(
            event.status_code,
            chunked,
            has_length=not chunked and headers.value_of(fields, b"content-length") is not None,
            event_stream=headers.is_event_stream(fields),
            compressed=headers.is_compressed(fields),
            before_id=before_id,
            after_id=after_id,
        )
