"""The proxies under test: how each is started, pinned, awaited and stopped."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.bench.generator import BenchError
from tests.bench.shapes import API_KEY, MODEL

ROOT = Path(__file__).parents[2]
READY_TIMEOUT_S = 60
STOP_TIMEOUT_S = 5
OFFLINE = {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    ready_path: str = "/health"


@dataclass(frozen=True)
class Peer:
    port: int
    process: psutil.Process | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def pids(self) -> list[int]:
        tree = [self.process, *self.process.children(recursive=True)] if self.process else []
        return sorted(process.pid for process in tree)


def _from_debian(name: str) -> str:
    if program := shutil.which(name) or shutil.which(f"/usr/sbin/{name}"):
        return program
    raise BenchError(f"not installed: apt-get install {name}, or leave it out with --peers")


def _from_pypi(name: str) -> str:
    program = Path(os.environ.get("BENCH_PEERS_BIN") or ROOT / ".venv-bench" / "bin") / name
    if not program.exists():
        raise BenchError(f"{program} is missing: run `make bench`, or leave it out with --peers")
    return str(program)


def _configure(name: str, port: int, worker_port: int, folder: Path) -> str:
    template = string.Template(Path(__file__).with_name(f"{name}.in").read_text())
    (folder / name).write_text(template.substitute(port=port, worker_port=worker_port))
    return str(folder / name)


def _nginx(port: int, worker_port: int, folder: Path) -> Launch:
    config = _configure("nginx.conf", port, worker_port, folder)
    return Launch([_from_debian("nginx"), "-p", str(folder), "-c", config, "-e", "stderr"])


def _haproxy(port: int, worker_port: int, folder: Path) -> Launch:
    return Launch(
        [_from_debian("haproxy"), "-db", "-f", _configure("haproxy.cfg", port, worker_port, folder)]
    )


def _router_flags(port: int, worker_port: int) -> list[str]:
    """With one worker there is nothing to choose, so the routers get their cheapest policy."""
    return [
        *("--worker-urls", f"http://127.0.0.1:{worker_port}", "--policy", "round_robin"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port(other_than=port))),
    ]


def _vllm_router(port: int, worker_port: int, folder: Path) -> Launch:
    command = [_from_pypi("vllm-router"), *_router_flags(port, worker_port), "--log-level", "error"]
    return Launch(command, OFFLINE, "/readiness")


def _smg(port: int, worker_port: int, folder: Path) -> Launch:
    flags = [*_router_flags(port, worker_port), "--log-level", "warn", "--disable-tokenizer-autoload"]
    return Launch([_from_pypi("smg"), "launch", *flags], OFFLINE, "/readiness")


def _litellm(port: int, worker_port: int, folder: Path) -> Launch:
    model = {
        "model": f"hosted_vllm/{MODEL}",
        "api_base": f"http://127.0.0.1:{worker_port}/v1",
        "api_key": "none",
    }
    config = folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    return Launch(
        [_from_pypi("litellm"), "--config", str(config), "--host", "127.0.0.1", "--port", str(port)],
        OFFLINE
        | {
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_MODE": "PRODUCTION",
            "LITELLM_MASTER_KEY": API_KEY,
        },
        "/health/liveliness",
    )


def _tailrace(port: int, worker_port: int, folder: Path) -> Launch:
    return Launch(
        [sys.executable, "-m", "proxy"],
        {
            "TAILRACE_WORKER_URL": f"http://127.0.0.1:{worker_port}",
            "TAILRACE_LISTEN": f"127.0.0.1:{port}",
            "TAILRACE_ADMIN_LISTEN": f"127.0.0.1:{free_port(other_than=port)}",
        },
    )


# With no launcher, the clients talk straight to the worker.
PEERS: dict[str, Callable[[int, int, Path], Launch] | None] = {
    "direct": None,
    "nginx": _nginx,
    "haproxy": _haproxy,
    "vllm-router": _vllm_router,
    "smg": _smg,
    "litellm": _litellm,
    "tailrace": _tailrace,
}


@contextlib.contextmanager
def started(
    name: str, worker_port: int, core: int, folder: Path, settings: Mapping[str, str]
) -> Iterator[Peer]:
    launcher = PEERS[name]
    if launcher is None:
        yield Peer(worker_port)
        return
    port = free_port()
    launch = launcher(port, worker_port, folder)
    # The caller's own TAILRACE_ variables would make the settings other than the defaults.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TAILRACE_")}
    log_file = folder / f"{name}.log"
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            launch.command,
            env=inherited | launch.environment | dict(settings),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
            # Before exec, so that every thread and child inherits the core.
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
    try:
        _await_ready(process, port, launch.ready_path)
        yield Peer(port, psutil.Process(process.pid), launch.environment)
    except BenchError as error:
        raise BenchError(f"{error} (its log is {log_file})") from None
    finally:
        _stop(process)


def free_port(other_than: int | None = None) -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) != other_than:
                return port


def _is_healthy(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _await_ready(process: subprocess.Popen[bytes], port: int, path: str) -> None:
    deadline = time.monotonic() + READY_TIMEOUT_S
    while not _is_healthy(port, path):
        if process.poll() is not None:
            raise BenchError(f"exited with status {process.returncode} before it was ready")
        if time.monotonic() > deadline:
            raise BenchError(f"GET {path} was not 200 within {READY_TIMEOUT_S} s")
        time.sleep(0.01)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
