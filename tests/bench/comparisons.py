"""The scenarios that set tailrace beside other proxies."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from tests.bench import loads, shapes
from tests.bench.generator import Reading
from tests.bench.plan import Plan
from tests.bench.report import Report, Spread
from tests.bench.rig import Rig

ROUTERS = ("vllm-router", "smg")
# In the order of their turns: tailrace runs next to the peers that it is judged against.
FAST_PEERS = ("direct", "haproxy", "nginx", "tailrace", *ROUTERS)
LITELLM_STREAMS = 5
# Behind schedule, events bunch up and each costs less, so the window says little about the planned load.
RATE_TOLERANCE = 0.02

CPU = "CPU per event, µs"
RATIO = "Ratio to nginx"
MEDIAN = "Median delay added, µs"
P99 = "99th pct delay added, µs"


def is_off_pace(rounds: Sequence[Reading], events_per_s: float) -> bool:
    paces = [r.event_delay.count / r.window_ns * 1e9 / events_per_s for r in rounds]
    return sum(abs(pace - 1) > RATE_TOLERANCE for pace in paces) * 3 >= len(paces)


def add_cpu_per_event(
    report: Report, plans: Mapping[str, Plan], readings: Mapping[str, Sequence[Reading]]
) -> None:
    for name, rounds in readings.items():
        row = report.rows[name] = {}
        if name != "direct":
            row[CPU] = Spread.of(r.proxy_cpu_ns / r.event_delay.count / 1e3 for r in rounds)
        if is_off_pace(rounds, loads.events_per_s(plans[name])):
            report.off_pace.append(name)
    for name, row in report.rows.items():
        if CPU in row and "nginx" in readings and plans[name] is plans["nginx"]:
            row[RATIO] = row[CPU] / report.rows["nginx"][CPU]


def judge_against_nginx(report: Report, limit: float) -> None:
    claim, rows = f"CPU per event at most {limit} times nginx's", ("tailrace", "nginx")
    if report.has(claim, RATIO, rows):
        report.judge(claim, report.rows["tailrace"][RATIO].median, limit, rows)


def _judge_against_routers(report: Report, column: str, times: float = 1) -> None:
    factor = "" if times == 1 else f"{times} times "
    claim, rows = f"{column}: at most {factor}the better Rust router's", ("tailrace", *ROUTERS)
    if report.has(claim, column, rows):
        best = min(report.rows[name][column].median for name in ROUTERS)
        report.judge(claim, report.rows["tailrace"][column].median, times * best, rows)


def _judge_ratio(report: Report, column: str, heading: str, peer: str, limit: float) -> None:
    """Adds each row's ratio to `peer` under `heading`, and judges tailrace's."""
    if base := report.rows.get(peer, {}).get(column):
        for row in report.rows.values():
            if column in row:
                row[heading] = row[column] / base
    claim, rows = f"{column}: ratio to {peer}'s at most {limit}", ("tailrace", peer)
    if report.has(claim, column, rows):
        report.judge(claim, report.rows["tailrace"][heading].median, limit, rows)


def _add_delay(
    report: Report, readings: Mapping[str, Sequence[Reading]], column: str, series: str, field: str
) -> None:
    delays = {
        name: Spread.of(getattr(getattr(reading, series), field) / 1e3 for reading in rounds)
        for name, rounds in readings.items()
        if name in FAST_PEERS
    }
    if direct := delays.pop("direct", None):
        report.rows.pop("direct", None)
        report.notes.append(f"{column}: beyond the {direct} of a direct connection.")
        for name, delay in delays.items():
            report.rows.setdefault(name, {})[column] = delay - direct


def chat(rig: Rig, report: Report) -> None:
    report.load = f"{loads.STREAMS} chat streams of 50 events/s"
    plans = dict.fromkeys(FAST_PEERS, loads.steady(shapes.chat, rig.window_s))
    light = loads.steady(shapes.chat, rig.window_s, LITELLM_STREAMS)
    plans["litellm"] = dataclasses.replace(light, count_only=True)
    readings = rig.compare(plans, report.failures)
    add_cpu_per_event(report, plans, readings)
    _add_delay(report, readings, MEDIAN, "event_delay", "median_ns")
    _add_delay(report, readings, P99, "event_delay", "p99_ns")
    if "litellm" in readings:
        report.notes.append(
            f"litellm carries {LITELLM_STREAMS} streams. It re-encodes events, so they are counted, "
            "not compared or timed."
        )
    judge_against_nginx(report, 1.2)
    for column in (CPU, MEDIAN, P99):
        _judge_against_routers(report, column)


def other_shape(shape: loads.Shape, rig: Rig, report: Report) -> None:
    report.load = f"{loads.STREAMS} streams of 50 events/s"
    plans = dict.fromkeys(("nginx", "tailrace"), loads.steady(shape, rig.window_s))
    add_cpu_per_event(report, plans, rig.compare(plans, report.failures))
    judge_against_nginx(report, 1.6)


def steps(rig: Rig, report: Report) -> None:
    report.load = f"{loads.STREAMS} chat streams that get their events in one burst every 20 ms"
    plans = dict.fromkeys(FAST_PEERS, loads.steps(rig.window_s))
    readings = rig.compare(plans, report.failures)
    add_cpu_per_event(report, plans, readings)
    _judge_ratio(report, CPU, "Ratio to vllm-router", "vllm-router", 1)
    p99 = "99th pct delay, µs"
    for name, rounds in readings.items():
        report.rows[name]["Median delay, µs"] = Spread.of(r.event_delay.median_ns / 1e3 for r in rounds)
        report.rows[name][p99] = Spread.of(r.event_delay.p99_ns / 1e3 for r in rounds)
    _judge_ratio(report, p99, "99th pct ratio to nginx", "nginx", 2)
    report.notes.append(
        "Delays are whole. The clients read once a burst is written, which direct's row shows."
    )


def short(rig: Rig, report: Report) -> None:
    report.load = "200 requests/s, each 2 KB in and 20 events out"
    shape = functools.partial(shapes.long_prompt, size=1800)
    plan = loads.whole_requests(shape, 18, round(200 * rig.window_s), spacing_s=1 / 200, tick_s=0.002)
    readings = rig.compare(dict.fromkeys(FAST_PEERS, plan), report.failures)
    cpu, delay = "CPU per request, µs", "First-byte delay added, µs"
    for name, rounds in readings.items():
        report.rows[name] = {cpu: Spread.of(r.proxy_cpu_ns / plan.requests / 1e3 for r in rounds)}
    _add_delay(report, readings, delay, "first_byte", "median_ns")
    report.notes.append("litellm is left out: it cannot carry this load.")
    for column in (cpu, delay):
        _judge_against_routers(report, column, 1.5)


def saturated(rig: Rig, report: Report) -> None:
    report.load = f"small embeddings requests, {loads.AT_ONCE} at a time"
    for variant, own_connections in {"kept alive": False, "new connection": True}.items():
        plan, failures = loads.saturated(rig.window_s, own_connections), {}
        # Each variant has processes and ports of its own, so it meets none of the other's closed connections.
        apart = dataclasses.replace(rig, folder=rig.folder / variant.replace(" ", "-"))
        readings = apart.compare({name: plan for name in FAST_PEERS if name != "direct"}, failures)
        report.failures |= {f"{name}, {variant}": cause for name, cause in failures.items()}
        cpu = f"CPU per request, {variant}, µs"
        for name, rounds in readings.items():
            row = report.rows.setdefault(name, {})
            row[cpu] = Spread.of(r.proxy_cpu_ns / plan.requests / 1e3 for r in rounds)
            row[f"Requests/s, {variant}"] = Spread.of(plan.requests / r.window_ns * 1e9 for r in rounds)
        _judge_ratio(report, cpu, f"CPU ratio, {variant}", "vllm-router", 2)
    report.notes.append(f"A window is {plan.requests:,} requests. Ratios are to vllm-router.")


def image(rig: Rig, report: Report) -> None:
    report.load = f"one 20 MB image among {loads.STREAMS} chat streams"
    plan = loads.with_image(max(rig.window_s, 0.5), 20_000_000)
    few = dataclasses.replace(rig, rounds=min(rig.rounds, 3))
    readings = few.compare(dict.fromkeys(("direct", "nginx", "tailrace"), plan), report.failures)
    _add_delay(report, readings, P99, "event_delay", "p99_ns")
    _add_delay(report, readings, "Longest delay added, µs", "event_delay", "max_ns")
    report.notes.append("This scenario has no target.")
