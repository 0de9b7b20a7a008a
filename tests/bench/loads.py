"""The plans that the scenarios run."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable

from tests.bench import shapes
from tests.bench.plan import Plan, Script

Shape = Callable[[random.Random, int], Script]

STREAMS = 256
TICK_S = 1 / 50
RAMP_S = 0.25
SETTLE_S = 0.15
# Streams play different texts, so that neighbouring events are not copies of each other.
TEXTS = 32


def whole_requests(shape: Shape, tokens: int, requests: int, spacing_s: float, tick_s: float) -> Plan:
    """The window holds every request from its start to its end."""
    scripts = [shape(random.Random(seed), tokens) for seed in range(min(requests, TEXTS))]
    return Plan(scripts, shapes.PROBE_ROUTES, requests, spacing_s, tick_s)


def steady(shape: Shape, window_s: float, streams: int = STREAMS) -> Plan:
    """Streams that all open before the window and end after it: the cost of relaying alone."""
    # With no factor in common, the streams' starts land on evenly spaced phases of a tick, one each.
    ramp_ticks = next(n for n in itertools.count(math.ceil(RAMP_S / TICK_S)) if math.gcd(n, streams) == 1)
    start_s = ramp_ticks * TICK_S + SETTLE_S
    tokens = math.ceil((start_s + window_s) / TICK_S) + 2
    plan = whole_requests(shape, tokens, streams, ramp_ticks * TICK_S / streams, TICK_S)
    return dataclasses.replace(plan, window_start_s=start_s, window_s=window_s)


def events_per_s(steady_plan: Plan) -> float:
    return steady_plan.requests / steady_plan.tick_s


def with_image(window_s: float, size: int) -> Plan:
    plan = steady(shapes.chat, window_s)
    image = dataclasses.replace(shapes.image(random.Random(0), 2, size), delay_s=SETTLE_S + TICK_S)
    others = itertools.islice(itertools.cycle(plan.scripts), plan.requests)
    return dataclasses.replace(plan, scripts=[*others, image], requests=plan.requests + 1)


def unread(clients: int) -> Plan:
    """Each client is offered 2 MB in 2 s, and takes none. The run ends a second after the last offer."""
    script = dataclasses.replace(shapes.chat(random.Random(0), 1000, per_event=350), unread=True)
    return Plan([script], shapes.PROBE_ROUTES, clients, 3 / clients, TICK_S / 10, window_s=6)


def warm_up(count_only: bool = False) -> Plan:
    plan = whole_requests(shapes.chat, 5, requests=2, spacing_s=0.01, tick_s=0.002)
    return dataclasses.replace(plan, count_only=count_only, grace_s=20)
