"""Builds and drives the C load generator in loadgen/."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from tests.bench.plan import Plan

SOURCES = Path(__file__).parent / "loadgen"
C_FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Wno-unused-parameter"]


class BenchError(Exception):
    """The run gave no figure that can be trusted."""


class Series(msgspec.Struct):
    total: int  # over the whole run; the other fields cover the window
    count: int
    median_ns: int | None = None
    p99_ns: int | None = None
    max_ns: int | None = None


class Reading(msgspec.Struct):
    """One run of a plan. loadgen/meter.h defines the series."""

    window_ns: int
    proxy_cpu_ns: int
    generator_cpu_ns: int
    event_delay: Series
    first_byte: Series
    send_lateness: Series
    blocked_responses: int = 0


def cpu_ns(pid: int) -> int:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise BenchError(f"the CPU clock of process {pid}: {os.strerror(error)}")
    return time.clock_gettime_ns(clock.value)


def build(folder: Path) -> Path:
    if not shutil.which("cc"):
        raise BenchError("the load generator needs a C compiler named cc: apt-get install gcc")
    program = folder / "loadgen"
    if subprocess.run(["cc", *C_FLAGS, "-o", program, *sorted(SOURCES.glob("*.c"))]).returncode:
        raise BenchError("the load generator did not compile")
    return program


class Generator:
    """A running generator. Its worker answers probes at once; `run` starts the clients."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.worker_port = int(self._read_line())

    def run(self, port: int, proxy_pids: Sequence[int] = (), plan_index: int = 0) -> Reading:
        with contextlib.suppress(BrokenPipeError):  # it has failed, and the read says why
            os.write(
                self._process.stdin.fileno(),
                " ".join(map(str, [plan_index, port, *proxy_pids, "\n"])).encode(),
            )
        return msgspec.json.decode(self._read_line(), type=Reading)

    def stop(self) -> None:
        self._process.kill()

    def _read_line(self) -> str:
        if line := self._process.stdout.readline():
            return line
        complaint = self._process.stderr.read().strip()
        raise BenchError(complaint or f"the load generator ended with status {self._process.wait()}")


@contextlib.contextmanager
def started(program: Path, plans: Sequence[Plan], folder: Path) -> Iterator[Generator]:
    files = [folder / f"plan-{index}" for index in range(len(plans))]
    for file, plan in zip(files, plans, strict=True):
        file.write_bytes(plan.encode())
    pipe = subprocess.PIPE
    # Leaving the block closes stdin, which ends the generator.
    with subprocess.Popen([program, *files], stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        yield Generator(process)
