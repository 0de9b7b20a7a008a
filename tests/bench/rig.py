"""Starts each peer once, with a generator of its own, and lets the peers take turns."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from tests.bench import generator, loads, peers
from tests.bench.generator import BenchError, Generator, Reading
from tests.bench.plan import Plan

T = TypeVar("T")
NEIGHBOUR = "neighbour"
"""The User-Agent of requests that are not the generator's."""


@dataclass
class Lane:
    load: Generator
    peer: peers.Peer
    plans: Sequence[Plan]
    answered: int = 0

    def run(self, index: int = 0) -> Reading:
        pids, plan = self.peer.pids(), self.plans[index]
        reading = self.load.run(self.peer.port, pids, index)
        if self.peer.pids() != pids:
            raise BenchError("its processes changed during the run, so some CPU time went uncounted")
        if not plan.scripts[0].unread:
            self.answered += plan.requests
            if not reading.event_delay.count:
                raise BenchError("no event passed inside the window")
        return reading


def logged(log: str, event: str) -> list[dict]:
    records = (json.loads(line) for line in log.splitlines() if line.startswith("{"))
    return [record for record in records if record["event"] == event]


def check_recovery(log: str, by: str) -> None:
    if (ways := [record["recovery_by"] for record in logged(log, "recovery_ready")]) != [by]:
        raise BenchError(f"tailrace should be ready to recover by {by} throughout, but it logged {ways}")


def check_verdicts(log: str, answered: int) -> None:
    """A stream that tailrace did not follow to a clean end may have cost it less."""
    requests = [record for record in logged(log, "request") if record["method"] == "POST"]
    requests = [record for record in requests if record.get("user_agent") != NEIGHBOUR]
    verdicts = Counter(" ".join([record["outcome"], *map(str, record["findings"])]) for record in requests)
    if verdicts["completed"] != answered:
        raise BenchError(
            f"{answered} requests should be logged as completed with no finding: {dict(verdicts)}"
        )


@dataclass(frozen=True)
class Rig:
    program: Path
    folder: Path
    core: int
    chosen_peers: Sequence[str]
    rounds: int
    window_s: float

    @contextlib.contextmanager
    def lane(
        self, name: str, plans: Sequence[Plan], label: str = "", warm: bool = True, **settings: str
    ) -> Iterator[Lane]:
        folder = self.folder / (label or name)
        folder.mkdir(parents=True, exist_ok=True)
        warm_up = replace(loads.warm_up(plans[0].count_only), routes=plans[0].routes)
        # A closed loop is measured from its first request, so it needs its own route and connections warm.
        plans = [*plans, plans[0] if plans[0].at_once else warm_up]
        with (
            generator.started(self.program, plans, folder) as load,
            peers.started(name, load.worker_port, self.core, folder, settings) as peer,
        ):
            lane = Lane(load, peer, plans)
            try:
                if warm:
                    lane.run(len(plans) - 1)
                yield lane
            finally:
                load.stop()  # first, or the peer would wait for unread streams
        if name == "tailrace":
            check_verdicts((folder / "tailrace.log").read_text(), lane.answered)

    def compare(self, plans: Mapping[str, Plan], failures: dict[str, str]) -> dict[str, list[Reading]]:
        """The readings of each chosen peer that lasted. The others go into `failures`."""
        readings = {name: [] for name in plans if name in self.chosen_peers}
        lanes = {}

        @contextlib.contextmanager
        def surviving(name: str) -> Iterator[None]:
            try:
                yield
            except BenchError as error:
                failures.setdefault(name, str(error))
                print(f"{name} failed, and the others go on", file=sys.stderr)

        with contextlib.ExitStack() as stack:
            for name in readings:
                stack.enter_context(surviving(name))  # for the checks made as it stops
                with surviving(name):
                    lanes[name] = stack.enter_context(self.lane(name, [plans[name]]))
            for name in turns(list(lanes), self.rounds):
                if name not in failures:
                    with surviving(name):
                        readings[name].append(lanes[name].run())
        return {name: rounds for name, rounds in readings.items() if name not in failures}


def turns(players: Sequence[T], rounds: int) -> Iterator[T]:
    """Forwards, then backwards: neighbours stay close in time, and a steady drift favours nobody."""
    for number in range(rounds):
        yield from reversed(players) if number % 2 else players
