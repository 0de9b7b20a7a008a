"""The scenarios that measure tailrace alone: crowds, growth and start-up."""

import dataclasses
import functools
import http.client
import re
import resource
import time
from contextlib import closing
from pathlib import Path

from tests.bench import loads, shapes
from tests.bench.generator import BenchError
from tests.bench.report import Report, Spread
from tests.bench.rig import Lane, Rig, turns

RAISED = {"TAILRACE_MAX_INFLIGHT": "20000"}
SPARE_DESCRIPTORS = 200
UNREAD_CLIENTS = 1000


def _memory(lane: Lane, field: str) -> int:
    """Of the keeper and the relay together."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in lane.peer.pids()]
    return sum(int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) for status in statuses) * 1024


def longest_lag_bound_s(metrics: str) -> float:
    """The bound of the lowest histogram bucket that holds every lag."""
    buckets = re.findall(r'^tailrace_loop_lag_seconds_bucket\{le="(.+)"\} (.+)', metrics, re.MULTILINE)
    if not buckets or not float(buckets[-1][1]):
        raise BenchError("/metrics has no sample of tailrace_loop_lag_seconds")
    return next(float(bound) for bound, count in buckets if count == buckets[-1][1])


def _metrics(lane: Lane) -> str:
    address = lane.peer.environment["TAILRACE_ADMIN_LISTEN"]
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def open_streams(rig: Rig, report: Report) -> None:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    streams = min(10_000, (descriptors - SPARE_DESCRIPTORS) // 2)
    report.load = f"{streams:,} open streams of 1 event/s"
    if streams < 10_000:
        report.notes.append(f"A stream takes two descriptors, and the hard limit here is {descriptors:,}.")
    plan = loads.whole_requests(shapes.chat, 16, streams, spacing_s=1 / 1500, tick_s=1)
    plan = dataclasses.replace(plan, grace_s=20)
    with rig.lane("tailrace", [plan], **RAISED) as lane:
        before = _memory(lane, "VmRSS")
        reading = lane.run()
        each_kb = (_memory(lane, "VmHWM") - before) / streams / 1e3
        pause_ms = longest_lag_bound_s(_metrics(lane)) * 1e3
    report.rows["tailrace"] = {
        "Peak memory each, KB": Spread.of([each_kb]),
        "Longest loop lag, ms, at most": Spread.of([pause_ms]),
        "Longest event delay, ms": Spread.of([reading.event_delay.max_ns / 1e6]),
    }
    # Otherwise the first streams may have ended before the last opened.
    if streams * plan.spacing_s + reading.first_byte.max_ns / 1e9 > plan.scripts[0].response[-1].tick:
        report.off_pace.append("tailrace")
    report.judge("at most 30 KB each", each_kb, 30, ["tailrace"])
    report.judge("no pause of the loop over 50 ms", pause_ms, 50, ["tailrace"])


def stalled(rig: Rig, report: Report) -> None:
    report.load = f"{UNREAD_CLIENTS:,} clients that stop reading, beside {loads.STREAMS} chat streams"
    plans = [loads.steady(shapes.chat, rig.window_s), loads.unread(UNREAD_CLIENTS)]
    # One process, before and after: a second one would share its core with the first one's sweeps.
    with rig.lane("tailrace", plans, "stalled", **RAISED) as burdened:
        delays = {
            "usual": [burdened.run().event_delay.p99_ns / 1e3 for _ in range(rig.rounds)],
            "stalled": [],
        }
        before = _memory(burdened, "VmRSS")
        burdened.run(1)
        for _ in range(rig.rounds):
            reading = burdened.run()
            if reading.blocked_responses != UNREAD_CLIENTS:
                raise BenchError(f"only {reading.blocked_responses} streams were held back at the worker")
            delays["stalled"].append(reading.event_delay.p99_ns / 1e3)
        each_kib = (_memory(burdened, "VmHWM") - before) / UNREAD_CLIENTS / 1024
    column = "Others' 99th pct delay, µs"
    report.rows = {name: {column: Spread.of(values)} for name, values in delays.items()}
    ratio = report.rows["stalled"][column] / report.rows["usual"][column]
    report.rows["stalled"] |= {"Ratio to usual": ratio, "Peak memory each, KiB": Spread.of([each_kib])}
    report.judge("under 256 KiB each", each_kib, 256)
    report.judge("the others' 99th percentile within twice its usual", ratio.median, 2)


def tenfold(rig: Rig, report: Report) -> None:
    report.load = "CPU time when one thing grows ten times"
    partial = functools.partial
    growths = {
        "streams, 25 to 250": lambda n: loads.steady(shapes.chat, rig.window_s, 25 * n),
        "stream length, 80 to 800 events": lambda n: loads.whole_requests(
            shapes.chat, 80 * n, 8, 1 / 8000, 0.001
        ),
        "event size, 1 to 10 KB": lambda n: loads.whole_requests(
            partial(shapes.chat, per_event=200 * n), 50, 8, 1 / 1600, 0.005
        ),
        "body size, 0.2 to 2 MB": lambda n: loads.whole_requests(
            partial(shapes.long_prompt, size=200_000 * n), 2, 8, 0.04, 0.001
        ),
    }
    with rig.lane("tailrace", [plan(n) for plan in growths.values() for n in (1, 10)]) as lane:
        for place, name in enumerate(growths):
            costs = ([], [])
            for size in turns((0, 1), min(rig.rounds, 5)):
                costs[size].append(lane.run(2 * place + size).proxy_cpu_ns / 1e6)
            small, large = map(Spread.of, costs)
            report.rows[name] = {"Before, ms": small, "After, ms": large, "Ratio": large / small}
    for name, row in report.rows.items():
        report.judge(f"{name}: at most 10 times the cost", row["Ratio"].median, 10)


def _until_logged(rig: Rig, lane: Lane) -> None:
    """A relay that is killed loses the lines that it has not written yet."""
    log, due_at = rig.folder / "tailrace/tailrace.log", time.monotonic() + 5
    while log.read_text().count('"method":"POST"') < lane.answered and time.monotonic() < due_at:
        time.sleep(0.01)


def start(rig: Rig, report: Report) -> None:
    report.load = "from starting tailrace, attached, or killing its relay, to the next answer"
    plan = dataclasses.replace(loads.warm_up(), requests=1)
    starts, replacements, keepers = [], [], []
    for _ in range(min(rig.rounds, 5)):
        began = time.monotonic()
        with rig.lane("tailrace", [plan], warm=False) as lane:
            lane.run()
            starts.append(time.monotonic() - began)
            keeper = lane.peer.process
            [relay] = keeper.children()
            _until_logged(rig, lane)
            began = time.monotonic()
            relay.kill()
            _metrics(lane)  # its connection waits for the next relay
            replacements.append(time.monotonic() - began)
            keepers.append(keeper.memory_info().rss / 1e6)
    row = report.rows["tailrace"] = {
        "Start, s": Spread.of(starts),
        "A killed relay's replacement, s": Spread.of(replacements),
        "Keeper, MB": Spread.of(keepers),
    }
    for (name, spread), limit in zip(row.items(), (1, 2, 30), strict=True):
        report.judge(f"{name}: under {limit}", spread.median, limit)
