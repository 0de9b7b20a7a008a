"""STRICT: holds back an event until it is whole and judged."""

from proxy.observe.observer import Observer

# An event that has outgrown this is no `[DONE]`, so holding more of it would decide nothing.
MAX_HELD_BYTES = 64 * 1024


class Holdback:
    __slots__ = ("_held", "_observer", "_released_bytes")

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._held = bytearray()
        self._released_bytes = 0

    @property
    def between_events(self) -> bool:
        """From the client's side."""
        stream = self._observer.stream
        return stream is not None and self._released_bytes in (stream.splitter.open_event_at, stream.end_at)

    def release(self, payload: bytes, *, last: bool = False) -> bytes:
        """What may be sent, now that the observer has seen `payload`."""
        self._held += payload
        stream, size = self._observer.stream, len(self._held)
        if stream and self._observer.unfinished:
            whole_at = stream.splitter.open_event_at if stream.end_at is None else stream.end_at
            size = max(0, whole_at - self._released_bytes)
        elif stream and not last and stream.splitter.offset - stream.splitter.open_event_at <= MAX_HELD_BYTES:
            size = stream.splitter.open_event_at - self._released_bytes
        released = bytes(self._held[:size])
        del self._held[:size]
        self._released_bytes += size
        return released
