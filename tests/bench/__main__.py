"""Measures tailrace's CPU time, delay and memory, beside other proxies, and judges its targets."""

import argparse
import contextlib
import dataclasses
import os
import platform
import re
import sys
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
import psutil

from tests.bench import chart, generator, peers, pythons
from tests.bench.generator import BenchError
from tests.bench.report import Report
from tests.bench.rig import Rig
from tests.bench.scenarios import SCENARIOS

FOLDER = peers.ROOT / "build" / "bench"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add(
        "--scenario", nargs="+", default=list(SCENARIOS), help=f"any of {', '.join(SCENARIOS)} (default: all)"
    )
    add(
        "--peers",
        nargs="+",
        default=list(peers.PEERS),
        help=f"any of {', '.join(peers.PEERS)} (default: all)",
    )
    add("--rounds", type=int, default=7, help="windows for each peer (default: %(default)s)")
    add("--seconds", type=float, default=0.5, help="length of a window (default: %(default)s)")
    add("--chart", type=Path, metavar="FILE", help="draw the chat scenario there, as SVG")
    add("--json", action="store_true", help="print every round's figures on stdout, and the tables on stderr")
    arguments = parser.parse_args()

    def names(flag: str, words: list[str], known: Collection[str]) -> list[str]:
        chosen = list(dict.fromkeys(" ".join(words).replace(",", " ").split()))
        if not chosen or not set(chosen) <= set(known):
            parser.error(f"{flag} takes one or more of: {', '.join(known)}")
        return chosen

    arguments.peers = names("--peers", arguments.peers, peers.PEERS)
    arguments.scenario = names("--scenario", arguments.scenario, SCENARIOS)
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not 0.1 <= arguments.seconds <= 600:
        parser.error("--seconds must be from 0.1 to 600")
    if arguments.chart and not ("chat" in arguments.scenario and arguments.chart.parent.is_dir()):
        parser.error("--chart needs the chat scenario, and a file in a folder that exists")
    return arguments


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Linux {platform.release()}, {pythons.describe()}"


def reserve_proxy_core() -> int:
    """Moves this process, and so the generator, to one core, and returns another."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("two cores are needed: one for the proxy and one for the load")
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


def run_scenario(name: str, rig: Rig) -> Report:
    report, began = Report(name), time.monotonic()
    try:
        SCENARIOS[name](dataclasses.replace(rig, folder=rig.folder / name), report)
    except (BenchError, OSError, psutil.Error) as error:
        report.failures["the scenario"] = str(error)
    report.show()
    print(f"Took {time.monotonic() - began:.0f} s.", flush=True)
    return report


def main() -> int:
    arguments = parse_arguments()
    FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        program, core = generator.build(FOLDER), reserve_proxy_core()
        rig = Rig(program, FOLDER, core, arguments.peers, arguments.rounds, arguments.seconds)
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            print(
                f"{describe_machine()}\nFigures are the median (lowest to highest) of the rounds.", flush=True
            )
            reports = {name: run_scenario(name, rig) for name in arguments.scenario}
    except BenchError as error:
        print(f"benchmark failed: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if arguments.json:
        print(msgspec.json.encode({"machine": describe_machine(), "scenarios": reports}).decode())
    if arguments.chart and reports["chat"].rows:
        arguments.chart.write_text(chart.draw(reports["chat"]), encoding="utf-8")
    if any(report.failures for report in reports.values()):
        return 2
    verdicts = {target.verdict for report in reports.values() for target in report.targets}
    return 1 if verdicts & {"missed", "inconclusive"} else 0


if __name__ == "__main__":
    sys.exit(main())
