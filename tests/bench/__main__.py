"""Measures CPU time and delay per event through tailrace and its peers, in interleaved rounds."""

import argparse
import os
import platform
import re
import sys
from pathlib import Path

import msgspec

from tests.bench import generator, peers, report
from tests.bench.generator import BenchError, Reading
from tests.bench.plan import Plan
from tests.bench.scenarios import SCENARIOS

FOLDER = peers.ROOT / "build" / "bench"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    every_peer = ", ".join(peers.PEERS)
    add = parser.add_argument
    add("--rounds", type=int, default=5, help="times that each peer is measured (default: %(default)s)")
    add("--seconds", type=float, default=2.5, help="length of a measured window (default: %(default)s)")
    add("--peers", nargs="+", default=list(peers.PEERS), help=f"any of {every_peer} (default: all)")
    add("--scenario", choices=SCENARIOS, default="chat", help="the load (default: %(default)s)")
    add("--json", action="store_true", help="print every round's figures as JSON, in place of the table")
    arguments = parser.parse_args()
    arguments.peers = list(dict.fromkeys(" ".join(arguments.peers).replace(",", " ").split()))
    if not arguments.peers or not set(arguments.peers) <= set(peers.PEERS):
        parser.error(f"--peers takes one or more of: {every_peer}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not 0.1 <= arguments.seconds <= 600:
        parser.error("--seconds must be from 0.1 to 600")
    return arguments


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return (
        f"{processor}, {os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}"
    )


def reserve_proxy_core() -> int:
    """Moves this process, and so the generator, to one core, and returns another."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("two cores are needed: one for the proxy and one for the load")
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


def measure(name: str, program: Path, plan: Plan, core: int) -> Reading:
    try:
        with (
            generator.started(program, plan, FOLDER) as load,
            peers.started(name, load.worker_port, core, FOLDER) as peer,
        ):
            pids = peer.pids()
            reading = load.run(peer.port, pids)
            if peer.pids() != pids:
                raise BenchError("its processes changed during the run, so some CPU time went uncounted")
            if not (reading.event_delay.count and reading.send_lateness.count):
                raise BenchError("no event passed inside the window")
            return reading
    except BenchError as error:
        raise BenchError(f"{name}: {error}") from None


def run_rounds(names: list[str], count: int, plan: Plan) -> list[dict[str, Reading]]:
    FOLDER.mkdir(parents=True, exist_ok=True)
    program = generator.build(FOLDER)
    core = reserve_proxy_core()
    rounds = []
    for number in range(count):
        # The order rotates, so that no peer always has the same place in a round.
        first = number % len(names)
        order = names[first:] + names[:first]
        print(f"round {number + 1} of {count}: {', '.join(order)}", file=sys.stderr)
        rounds.append({name: measure(name, program, plan, core) for name in order})
    return rounds


def main() -> int:
    arguments = parse_arguments()
    scenario = SCENARIOS[arguments.scenario]
    try:
        rounds = run_rounds(arguments.peers, arguments.rounds, scenario.plan(arguments.seconds))
    except BenchError as error:
        print(f"benchmark failed: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    summary = report.summarise(scenario, rounds, arguments.seconds, describe_machine())
    if arguments.json:
        print(msgspec.json.encode(summary).decode())
    else:
        report.print_table(summary)
    return 0 if summary.target in ("met", None) else 1


if __name__ == "__main__":
    sys.exit(main())
