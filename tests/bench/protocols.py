"""The scenario that sets tailrace's gRPC front end beside its HTTP one."""

import subprocess
import sys

from tests.bench import loads, peers
from tests.bench.comparisons import CPU, is_off_pace
from tests.bench.generator import BenchError, Generator, Reading
from tests.bench.report import Report, Spread
from tests.bench.rig import Rig, check_verdicts, turns

PROTOCOLS = ("http", "grpc")
STREAMS = 32
MAX_ROUNDS = 5


def _take_turns(rig: Rig, load: Generator, rounds: int) -> dict[str, list[Reading]]:
    grpc_port = peers.free_port()
    settings = {"TAILRACE_GRPC_LISTEN": f"127.0.0.1:{grpc_port}"}
    readings = {protocol: [] for protocol in PROTOCOLS}
    with peers.started("tailrace", load.worker_port, rig.core, rig.folder, settings) as peer:
        ports = {"http": peer.port, "grpc": grpc_port}
        for protocol in turns(PROTOCOLS, rounds):
            readings[protocol].append(load.run(ports[protocol], peer.pids(), PROTOCOLS.index(protocol)))
    return readings


def grpc_beside_http(rig: Rig, report: Report) -> None:
    report.load = f"{STREAMS} completions streams of 50 events/s through tailrace, over HTTP and over gRPC"
    rounds = 1 + min(rig.rounds, MAX_ROUNDS)  # the first opens the connections, and is left out
    rig.folder.mkdir(parents=True, exist_ok=True)
    # A process of its own, since gRPC's threads would make it unsafe to fork the peers from this one.
    command, pipe = [sys.executable, "-m", "tests.bench.grpc_load", str(rig.window_s)], subprocess.PIPE
    with subprocess.Popen(command, cwd=peers.ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            readings = _take_turns(rig, Generator(child), rounds)
        finally:
            child.kill()
    check_verdicts((rig.folder / "tailrace.log").read_text(), len(PROTOCOLS) * rounds * STREAMS)
    for protocol, (_, *windows) in readings.items():
        if not all(window.event_delay.count for window in windows):
            raise BenchError(f"no event passed inside a window over {protocol}")
        report.rows[protocol] = {CPU: Spread.of(w.proxy_cpu_ns / w.event_delay.count / 1e3 for w in windows)}
        if is_off_pace(windows, STREAMS / loads.TICK_S):
            report.off_pace.append(protocol)
    report.rows["grpc"]["Ratio to HTTP"] = report.rows["grpc"][CPU] / report.rows["http"][CPU]
    report.notes.append("This scenario has no target.")
