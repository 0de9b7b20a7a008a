"""When a stream's output came."""

import operator
from collections.abc import Callable, Sequence

from proxy.observe.findings import Findings
from proxy.observe.rules import BURST_DELIVERY, LONG_SILENCE

_SILENCE_S = 30
_BURST_EVENTS = 20
_BURST_WAIT_S = 1
_BURST_SHARE_OF_WAIT = 0.02
_BURST_GAP_S = 0.0002


class Timing:
    """The wait for a stream's output and the gaps in it, less any time spent paused for the client."""

    __slots__ = (
        "_findings",
        "_first_place",
        "_last_at",
        "_on_gaps",
        "_silence_place",
        "_was_paused",
        "max_gap_s",
        "outputs",
        "span_s",
        "wait_s",
    )

    def __init__(
        self, findings: Findings, sent_at: float, on_gaps: Callable[[Sequence[float]], object]
    ) -> None:
        self._findings = findings
        self._on_gaps = on_gaps
        self._last_at = sent_at
        self.span_s = 0.0
        self._was_paused = False
        self._first_place = self._silence_place = (0, 0)
        self.outputs = 0
        self.wait_s: float | None = None
        self.max_gap_s = 0.0

    def output(self, now: float) -> None:
        gap = max(0.0, now - self._last_at)  # a pause may be excused before an earlier event is read
        self._last_at = now
        self.outputs += 1
        if self.wait_s is None:
            self.wait_s, self._first_place = gap, self._findings.place
            return
        self.span_s += gap
        self._on_gaps((gap,))
        if gap > self.max_gap_s:
            if self.max_gap_s <= _SILENCE_S < gap:
                self._silence_place = self._findings.place
            self.max_gap_s = gap

    def output_all(self, times: Sequence[float]) -> bool:
        """As `output` for each, unless one is first or after a long silence: those need their places."""
        gaps = list(map(operator.sub, times, (self._last_at, *times)))
        longest_s = max(gaps)
        if self.wait_s is None or longest_s > _SILENCE_S:
            return False
        self.span_s = sum(gaps, self.span_s)
        self._last_at = times[-1]
        self.outputs += len(gaps)
        self.max_gap_s = max(self.max_gap_s, longest_s)
        self._on_gaps(gaps)
        return True

    def resumed(self, paused_s: float, now: float) -> None:
        self._was_paused = True
        self._last_at = min(self._last_at + paused_s, now)

    def max_gap_until(self, now: float) -> float | None:
        """For a stream whose next output never came."""
        return max(self.max_gap_s, now - self._last_at) if self.outputs else None

    def per_token_s(self, tokens: float) -> float | None:
        return self.span_s / (tokens - 1) if self.outputs > 1 and tokens > 1 else None

    def end(self, lag_s: float, width: int) -> None:
        """`lag_s` is how long the caller itself was held up during the stream."""
        if self.max_gap_s - lag_s > _SILENCE_S:
            detail = f"{self.max_gap_s:.0f} s passed between two output events."
            self._findings.fire(LONG_SILENCE, detail, self._silence_place)
        if self.wait_s is None or self._was_paused or lag_s:
            return
        # One step of the engine rightly gives an event for every choice at once.
        if (
            self.outputs >= _BURST_EVENTS * width
            and self.wait_s >= _BURST_WAIT_S
            and self.span_s <= self.wait_s * _BURST_SHARE_OF_WAIT
            and self.span_s < (self.outputs - 1) * _BURST_GAP_S
        ):
            detail = f"After {self.wait_s:.1f} s, {self.outputs} events came in {self.span_s * 1000:.1f} ms."
            self._findings.fire(BURST_DELIVERY, detail, self._first_place)
