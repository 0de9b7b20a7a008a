"""Tells real streaming from lumps, by when a stream's events arrived. No I/O."""

import re
import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import msgspec

from proxy.diagnose.endpoint import TimedRead

Pattern = Literal["streaming", "one_lump", "lumps", "too_fast", "too_short"]

_MIN_EVENTS = 12
_PAUSE_S = 0.015
_MIN_EVENTS_PER_LUMP = 5
_GAP_IN_LUMP_S = 0.001
_NOTICEABLE_S = 0.1
_TIMING_COMMENT = re.compile(rb"^: tailrace_timing (\{.*\})$", re.MULTILINE)


class InnerTiming(msgspec.Struct):
    """The same stream as tailrace got it from the worker."""

    first_output_s: float
    span_s: float
    outputs: int


@dataclass(frozen=True)
class Delivery:
    """How one stream's output was spread over time when it reached `doctor`."""

    pattern: Pattern
    outputs: int
    first_output_s: float | None
    span_s: float
    lump_bytes: int | None
    """Set if the lumps are of one size, which is then a buffer's."""
    arrivals: list[TimedRead]
    at_tailrace: InnerTiming | None
    path_s: float = 0
    """What the way to tailrace and back adds to any answer."""

    @property
    def buffered(self) -> bool:
        return self.pattern in ("one_lump", "lumps")

    @property
    def held_by(self) -> Literal["worker", "between"] | None:
        """Which side of tailrace made the lumps, where its timing shows that."""
        inner = self.at_tailrace
        if inner is None or not self.buffered or self.first_output_s is None:
            return None
        # A buffer in between makes even the first output late; the worker's own lumps pass at once.
        held_s = self.first_output_s - inner.first_output_s - self.path_s
        steady_gap_s = inner.span_s / max(1, inner.outputs - 1)
        was_spread = steady_gap_s >= _GAP_IN_LUMP_S
        if was_spread and (self.pattern == "one_lump" or held_s > max(_PAUSE_S, 3 * steady_gap_s)):
            return "between"
        return "worker"


def _lumps(arrivals: list[TimedRead]) -> list[list[TimedRead]]:
    lumps: list[list[TimedRead]] = []
    for arrival in arrivals:
        if lumps and arrival.at_s - lumps[-1][-1].at_s < _PAUSE_S:
            lumps[-1].append(arrival)
        else:
            lumps.append([arrival])
    return [lump for lump in lumps if any(arrival.outputs for arrival in lump)]


def _common_size(lumps: list[list[TimedRead]]) -> int | None:
    sizes = [sum(arrival.wire_bytes for arrival in lump) for lump in lumps[:-1]]
    if len(sizes) < 2:
        return None
    usual = int(statistics.median(sizes))
    return usual if sum(abs(size - usual) <= usual / 8 for size in sizes) >= len(sizes) * 0.7 else None


def inner_timing(body: bytes) -> InnerTiming | None:
    with suppress(msgspec.DecodeError, ValueError):
        if comment := _TIMING_COMMENT.search(body):
            return msgspec.json.decode(comment[1], type=InnerTiming)
    return None


def judge(
    arrivals: list[TimedRead],
    one_token_s: float | None,
    inner: InnerTiming | None,
    *,
    burst: bool,
    path_s: float = 0,
) -> Delivery:
    """`one_token_s` is how long a whole one-token answer took, and `burst` the observer's own finding."""
    times = [arrival.at_s for arrival in arrivals if arrival.outputs]
    outputs = sum(arrival.outputs for arrival in arrivals)
    if outputs < _MIN_EVENTS:
        span_s = times[-1] - times[0] if times else 0
        return Delivery("too_short", outputs, min(times, default=None), span_s, None, arrivals, inner)
    first_s, span_s = times[0], times[-1] - times[0]
    lumps = _lumps(arrivals)
    inside_lumps_s = sum(lump[-1].at_s - lump[0].at_s for lump in lumps)
    bunched = outputs >= len(lumps) * _MIN_EVENTS_PER_LUMP and inside_lumps_s < outputs * _GAP_IN_LUMP_S / 2
    # A fast worker also delivers all at once, but its first token is no later for being followed by more.
    late = one_token_s is not None and first_s > max(2 * one_token_s, one_token_s + _NOTICEABLE_S)
    late = late or burst or (inner is not None and inner.span_s > span_s + _NOTICEABLE_S)
    size = _common_size(lumps) if bunched else None
    # A fast worker's few bunches can be of one size by chance, and hold nothing up for long.
    regular = size is not None and span_s > _NOTICEABLE_S
    pattern: Pattern = "streaming"
    if burst or (bunched and late and len(lumps) == 1):
        pattern = "one_lump"
    elif bunched and len(lumps) > 1 and (late or regular or span_s > 5 * _NOTICEABLE_S):
        pattern = "lumps"
    elif bunched:
        pattern = "too_fast"
    return Delivery(pattern, outputs, first_s, span_s, size, arrivals, inner, path_s)
