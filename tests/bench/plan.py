"""What the load generator sends and when, and the file that tells it (read by loadgen/plan.c)."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Wherever this stands in a request or a response, the generator writes that request's own 16 hex digits.
REQUEST_ID = "@@@REQUEST-ID@@@"
# Every request's body holds this, so that the worker can tell which one it is. Routers drop headers.
REQUEST_LABEL = f"ticket {REQUEST_ID}"
# As a window's length: it closes when the last response has ended.
UNTIL_THE_END = -1


@dataclass(frozen=True)
class Piece:
    """One write. The client must get `event` exactly; the framing around it is each hop's own."""

    before: bytes = b""
    event: bytes = b""
    after: bytes = b""
    tick: int = 0
    # What the worker sends in place of `event`, where the proxy is meant to change it.
    sent: bytes | None = None

    def encode(self) -> bytes:
        wire = self.before + (self.event if self.sent is None else self.sent) + self.after
        stored, event_at = (wire, len(self.before)) if self.sent is None else (wire + self.event, len(wire))
        id_offsets = [match.start() for match in re.finditer(REQUEST_ID.encode(), stored)]
        sizes = _numbers(len(stored), len(wire), event_at, len(self.event), self.tick, len(id_offsets))
        return sizes + _numbers(*id_offsets) + stored


@dataclass(frozen=True)
class Script:
    request: bytes
    response: Sequence[Piece]
    # Added to the time at which the request begins.
    delay_s: float = 0
    # The client never reads, and the request stays open after the run, until the generator ends.
    unread: bool = False
    # The client opens a connection for this request, and closes it after the response.
    own_connection: bool = False

    def encode(self) -> bytes:
        response = _counted([piece.encode() for piece in self.response])
        options = _numbers(round(self.delay_s * 1e9), self.unread, self.own_connection)
        return options + Piece(self.request).encode() + response


@dataclass(frozen=True)
class Plan:
    """Request `n` begins at `n * spacing_s` and plays `scripts[n % len(scripts)]`."""

    scripts: Sequence[Script]
    # The start of a probe's request line, and its whole answer. The first match wins.
    routes: Mapping[bytes, bytes]
    requests: int
    spacing_s: float
    tick_s: float
    window_start_s: float = 0
    window_s: float = UNTIL_THE_END
    # How long after the worker's last planned write an unfinished request fails the run.
    grace_s: float = 8
    # For a proxy that re-encodes events: at least as many must arrive, but their bytes are not compared.
    count_only: bool = False
    # A closed loop: this many requests begin at the start, and one more whenever one ends.
    # `spacing_s` and the scripts' delays then do not apply.
    at_once: int = 0
    # Ticks count from a request's planned start, however late it reaches the worker. So streams that
    # start together send their nth events together.
    in_step: bool = False

    def encode(self) -> bytes:
        last_tick = max(script.response[-1].tick for script in self.scripts)
        deadline_s = self.requests * self.spacing_s + last_tick * self.tick_s + self.grace_s
        times_s = (self.spacing_s, self.tick_s, self.window_start_s, self.window_s, deadline_s)
        return (
            _numbers(self.requests, self.at_once, *(round(time_s * 1e9) for time_s in times_s))
            + _numbers(self.count_only, self.in_step)
            + Piece(REQUEST_LABEL.removesuffix(REQUEST_ID).encode()).encode()
            + _counted(
                [Piece(start).encode() + Piece(answer).encode() for start, answer in self.routes.items()]
            )
            + _counted([script.encode() for script in self.scripts])
        )


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _counted(items: Sequence[bytes]) -> bytes:
    return _numbers(len(items)) + b"".join(items)
