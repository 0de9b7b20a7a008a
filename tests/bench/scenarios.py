"""The loads that the benchmark can run, and the target of each."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.bench import shapes
from tests.bench.plan import Plan, Script

RAMP_S = 0.5
SETTLE_S = 0.3
# Streams play different texts, so that neighbouring events are not copies of each other.
TEXTS = 32


@dataclass(frozen=True)
class SteadyStreams:
    """Streams that all open before the window and end after it: the cost of relaying alone."""

    shape: Callable[[random.Random, int], Script]
    streams: int
    events_per_stream_s: int
    max_cpu_ratio_to_nginx: float

    @property
    def events_per_s(self) -> int:
        return self.streams * self.events_per_stream_s

    def describe(self) -> str:
        return f"{self.streams} streams of {self.events_per_stream_s} events/s"

    def plan(self, window_s: float) -> Plan:
        tick_s = 1 / self.events_per_stream_s
        # With no factor in common, the streams' starts land on evenly spaced phases of a tick, one each.
        ramp_ticks = next(
            n for n in itertools.count(math.ceil(RAMP_S / tick_s)) if math.gcd(n, self.streams) == 1
        )
        window_start_s = ramp_ticks * tick_s + SETTLE_S
        tokens = math.ceil((window_start_s + window_s) / tick_s) + 2
        return Plan(
            scripts=[self.shape(random.Random(seed), tokens) for seed in range(TEXTS)],
            routes=shapes.PROBE_ROUTES,
            requests=self.streams,
            spacing_s=ramp_ticks * tick_s / self.streams,
            tick_s=tick_s,
            window_start_s=window_start_s,
            window_s=window_s,
        )


SCENARIOS = {
    "chat": SteadyStreams(shapes.chat, streams=256, events_per_stream_s=50, max_cpu_ratio_to_nginx=1.2),
}
