"""Turns the rounds' readings into medians, spreads and a verdict on the target."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from tests.bench.generator import Reading
from tests.bench.scenarios import SteadyStreams

# Behind schedule, events bunch up and each costs less, so the round says nothing about the planned load.
RATE_TOLERANCE = 0.02

COLUMNS = {
    "cpu_us_per_event": ("CPU per event, µs", ".1f"),
    "cpu_ratio_to_nginx": ("Ratio to nginx", ".2f"),
    "delay_median_us": ("Median delay, µs", ".0f"),
    "delay_p99_us": ("99th pct delay, µs", ".0f"),
}


class Spread(msgspec.Struct):
    median: float
    low: float
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> Self:
        return cls(statistics.median(rounds), min(rounds), max(rounds), rounds)

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}}-{self.high:{spec}})"


class Report(msgspec.Struct):
    load: str
    machine: str
    window_s: float
    peers: dict[str, dict[str, Spread]]
    max_cpu_ratio_to_nginx: float
    off_pace: list[str]
    # None unless both tailrace and nginx ran.
    target: Literal["met", "missed", "inconclusive"] | None


def _figures(reading: Reading, nginx: Reading | None) -> dict[str, float]:
    figures = {
        "events_per_s": reading.event_delay.count / reading.window_ns * 1e9,
        "delay_median_us": reading.event_delay.median_ns / 1000,
        "delay_p99_us": reading.event_delay.p99_ns / 1000,
        "generator_core_share": reading.generator_cpu_ns / reading.window_ns,
        "generator_lateness_p99_us": reading.send_lateness.p99_ns / 1000,
    }
    if reading.proxy_cpu_ns:
        figures["proxy_core_share"] = reading.proxy_cpu_ns / reading.window_ns
        figures["cpu_us_per_event"] = _cpu_us_per_event(reading)
        if nginx:
            figures["cpu_ratio_to_nginx"] = _cpu_us_per_event(reading) / _cpu_us_per_event(nginx)
    return figures


def _cpu_us_per_event(reading: Reading) -> float:
    return reading.proxy_cpu_ns / reading.event_delay.count / 1000


def summarise(
    scenario: SteadyStreams, rounds: Sequence[Mapping[str, Reading]], window_s: float, machine: str
) -> Report:
    peers = {}
    for name in rounds[0]:
        # A ratio is taken within its round, so that slow drift of the machine cancels out.
        rows = [_figures(readings[name], readings.get("nginx")) for readings in rounds]
        peers[name] = {figure: Spread.of([row[figure] for row in rows]) for figure in rows[0]}
    off_pace = [
        name
        for name, figures in peers.items()
        if any(
            abs(rate / scenario.events_per_s - 1) > RATE_TOLERANCE for rate in figures["events_per_s"].rounds
        )
    ]
    limit = scenario.max_cpu_ratio_to_nginx
    ratio = peers.get("tailrace", {}).get("cpu_ratio_to_nginx")
    if ratio is None:
        target = None
    elif {"tailrace", "nginx"}.intersection(off_pace):
        target = "inconclusive"
    else:
        target = "met" if ratio.median <= limit else "missed"
    return Report(scenario.describe(), machine, window_s, peers, limit, off_pace, target)


def print_table(report: Report) -> None:
    table = Table("Peer", *(title for title, _ in COLUMNS.values()), box=box.MARKDOWN)
    for name, figures in report.peers.items():
        cells = (format(figures[key], spec) if key in figures else "" for key, (_, spec) in COLUMNS.items())
        table.add_row(name, *cells)
    rounds = len(next(iter(report.peers.values()))["events_per_s"].rounds)
    busiest = max(figures["generator_core_share"].high for figures in report.peers.values())

    print(f"{report.load}, on {report.machine}")
    print(f"Median (lowest-highest) of {rounds} x {report.window_s:g} s")
    Console(width=120).print(table)
    print(f"Every byte arrived. The generator used at most {busiest:.0%} of its core.")
    for name in report.off_pace:
        rate = report.peers[name]["events_per_s"]
        print(f"{name} did not keep the pace, at {rate:.0f} events/s: is the machine busy?")
    if report.target:
        ratio = report.peers["tailrace"]["cpu_ratio_to_nginx"].median
        print(
            f"tailrace takes {ratio:.3f} times nginx's CPU per event. "
            f"Target, at most {report.max_cpu_ratio_to_nginx:g}: {report.target}."
        )
