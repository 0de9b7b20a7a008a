"""The proxies under test: how each is started, pinned, awaited and stopped."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.bench.generator import BenchError

ROOT = Path(__file__).parents[2]
READY_TIMEOUT_S = 30
STOP_TIMEOUT_S = 5


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peer:
    port: int
    process: psutil.Process | None = None

    def pids(self) -> list[int]:
        tree = [self.process, *self.process.children(recursive=True)] if self.process else []
        return sorted(process.pid for process in tree)


def _nginx(port: int, worker_port: int, folder: Path) -> Launch:
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if not program:
        raise BenchError("not installed: apt-get install nginx, or leave it out with --peers")
    template = string.Template(Path(__file__).with_name("nginx.conf.in").read_text())
    config = folder / "nginx.conf"
    config.write_text(template.substitute(port=port, worker_port=worker_port))
    return Launch([program, "-p", str(folder), "-c", str(config), "-e", "stderr"])


def _tailrace(port: int, worker_port: int, folder: Path) -> Launch:
    return Launch(
        [sys.executable, "-m", "proxy"],
        {
            "TAILRACE_WORKER_URL": f"http://127.0.0.1:{worker_port}",
            "TAILRACE_LISTEN": f"127.0.0.1:{port}",
            "TAILRACE_ADMIN_LISTEN": f"127.0.0.1:{_free_port(other_than=port)}",
        },
    )


# With no launcher, the clients talk straight to the worker.
PEERS: dict[str, Callable[[int, int, Path], Launch] | None] = {
    "direct": None,
    "nginx": _nginx,
    "tailrace": _tailrace,
}


@contextlib.contextmanager
def started(name: str, worker_port: int, core: int, folder: Path) -> Iterator[Peer]:
    launcher = PEERS[name]
    if launcher is None:
        yield Peer(worker_port)
        return
    port = _free_port()
    launch = launcher(port, worker_port, folder)
    # The caller's own TAILRACE_ variables would make the settings other than the defaults.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TAILRACE_")}
    log_file = folder / f"{name}.log"
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            launch.command,
            env=inherited | launch.environment,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
            # Before exec, so that every thread and child inherits the core.
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
    try:
        _await_ready(process, port)
        yield Peer(port, psutil.Process(process.pid))
    except BenchError as error:
        raise BenchError(f"{error} (its log is {log_file})") from None
    finally:
        _stop(process)


def _free_port(other_than: int | None = None) -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) != other_than:
                return port


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _await_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + READY_TIMEOUT_S
    while not _is_healthy(port):
        if process.poll() is not None:
            raise BenchError(f"exited with status {process.returncode} before it was ready")
        if time.monotonic() > deadline:
            raise BenchError(f"GET /health was not 200 within {READY_TIMEOUT_S} s")
        time.sleep(0.02)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
