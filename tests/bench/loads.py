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
# Over twice the mean number of events that tailrace observes in a batch, so a window has its share of those.
FEWEST_STEPS = 80
# The wait for the first step, in which a proxy can open every stream.
PREFILL_STEPS = 25
AT_ONCE = 32
# Their lengths differ, so that a proxy cannot serve them from a small cache of whole heads.
ANSWERS = 500
# A closed connection can hold its port for a minute, and `connect` slows down once half of Linux's 28,232
# ports are held towards one address. The default rounds and their warm-up make 12,000 connections.
REQUESTS_PER_WINDOW_S = 3000
MOST_REQUESTS = 12_000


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


def with_plugin(plan: Plan) -> Plan:
    """The ids come unasked. A tailrace that had not asked would pass them on, which fails the run."""
    scripts = [shapes.with_ids(script, random.Random(seed)) for seed, script in enumerate(plan.scripts)]
    return dataclasses.replace(plan, scripts=scripts, routes=shapes.PLUGIN_ROUTES)


def steps(window_s: float) -> Plan:
    """Streams that get their events in one burst a tick, as an engine's steps send them."""

    def after_prefill(rng: random.Random, tokens: int) -> Script:
        script = shapes.chat(rng, tokens)
        head, *rest = script.response
        later = [dataclasses.replace(piece, tick=piece.tick + PREFILL_STEPS) for piece in rest]
        return dataclasses.replace(script, response=[head, *later])

    settling, measured = math.ceil(SETTLE_S / TICK_S), max(FEWEST_STEPS, round(window_s / TICK_S))
    plan = whole_requests(after_prefill, settling + measured + 2, STREAMS, 0, TICK_S)
    # The window opens and closes just before a step, so that it cuts no burst in two.
    start_s = (PREFILL_STEPS + settling - 0.05) * TICK_S
    return dataclasses.replace(plan, window_start_s=start_s, window_s=measured * TICK_S, in_step=True)


def saturated(window_s: float, own_connections: bool) -> Plan:
    """A fixed number of embeddings requests, as fast as the proxy answers them."""
    rng = random.Random(0)
    scripts = [shapes.embedding(rng, rng.randint(3, 85), own_connections) for _ in range(ANSWERS)]
    requests = min(round(REQUESTS_PER_WINDOW_S * window_s), MOST_REQUESTS)
    # A proxy that answers fewer than 100 requests a second fails the run.
    return Plan(
        scripts, shapes.PROBE_ROUTES, requests, 0, TICK_S, grace_s=8 + requests / 100, at_once=AT_ONCE
    )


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
