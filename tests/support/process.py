"""tailrace as a real process.

`managed` gives it a worker of its own, and `attached` a FakeWorker. A test without an event loop asks it
through tests.support.blocking, and one on a loop through `driven`.
"""

import asyncio
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.support import wire
from tests.support.driver import Driver
from tests.support.logs import LogReader
from tests.support.stub_worker import COMMAND
from tests.support.waiting import PROCESS_S, eventually, until

ROOT = Path(__file__).resolve().parents[2]
# Descendants inherit this variable, so they can be found after their parent has gone.
MARK = "TEST_PROCESS_TREE"
STUB = shlex.join(COMMAND)
SERVE = f'exec {STUB} --uds "$0"'


def settings_environ(settings):
    """TAILRACE_* variables from names given with or without the prefix, in either case."""
    names = {"LISTEN": "127.0.0.1:0", "ADMIN_LISTEN": "127.0.0.1:0"}
    names |= {name.upper().removeprefix("TAILRACE_"): value for name, value in settings.items()}
    return {f"TAILRACE_{name}": str(value) for name, value in names.items() if value is not None}


def environ_with(settings):
    """Our own environment, with these settings and no others."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TAILRACE_")}
    return inherited | settings_environ(settings)


def altered(environ, relay=None, keeper=None):
    """With this environment, those processes first call a function, such as one of `alterations`."""
    functions = {"TEST_ALTER_RELAY": relay, "TEST_ALTER_KEEPER": keeper}
    names = {name: f"{one.__module__}:{one.__name__}" for name, one in functions.items() if one}
    if not names:
        return environ
    folders = [str(ROOT / "tests/support/startup"), str(ROOT), environ.get("PYTHONPATH")]
    return environ | names | {"PYTHONPATH": ":".join(filter(None, folders))}


def relays_of(keeper_pid):
    """Oldest first."""
    found = []
    for child in psutil.Process(keeper_pid).children():
        with contextlib.suppress(psutil.Error):
            if is_relay(child):
                found.append(child)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def is_relay(process):
    return any(word.endswith("relay_process.py") for word in process.cmdline())


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until_gone(process):
    await until(lambda: not is_alive(process), f"process {process.pid} to exit", PROCESS_S)


class TailraceProcess:
    """Runs `python -m proxy ARGS` for the length of a `with` block.

        with TailraceProcess(WORKER_URL="unix:/run/w.sock") as tailrace:
            tailrace.wait_ready()
            urlopen(tailrace.url + "/v1/models")

    Settings are keywords, with or without `TAILRACE_`; None unsets one. `env` adds other variables.
    `wrapper` is a command that runs it in its own place, as `nice` would.
    `alter_relay` and `alter_keeper` are functions for `altered`.
    `lines` holds stdout and stderr; what is not JSON appears as `{"event": "not_json", "text": ...}`.
    Leaving the block stops tailrace, and fails if that takes over `stop_timeout` or leaves a descendant.
    """

    def __init__(
        self,
        *args,
        env=None,
        stop_timeout=20,
        cwd=ROOT,
        wrapper=(),
        alter_relay=None,
        alter_keeper=None,
        **settings,
    ):
        self._cwd, self._wrapper = cwd, wrapper
        self._args = [str(arg) for arg in args]
        self._stop_timeout = stop_timeout
        self._mark = uuid.uuid4().hex
        self._seen = set()
        environ = environ_with(settings) | (env or {}) | {MARK: self._mark}
        self._env = altered(environ, alter_relay, alter_keeper)

    def __enter__(self):
        self._popen = subprocess.Popen(
            [*self._wrapper, sys.executable, "-m", "proxy", *self._args],
            cwd=self._cwd,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.pid = self._popen.pid
        self._process = psutil.Process(self.pid)
        self._started = self._process.create_time()
        self.log = LogReader(self._popen.stdout)
        self.lines = self.log.lines
        return self

    def __exit__(self, *_):
        faults = []
        self.send_signal(signal.SIGTERM)
        try:
            self.wait(self._stop_timeout)
        except subprocess.TimeoutExpired:
            faults.append(f"tailrace still ran {self._stop_timeout} s after SIGTERM")
            self._popen.kill()
            self._popen.wait()
        if self.returncode < 0:
            # A killed keeper cannot wait for its children. Its relay stops the worker, and then exits.
            with contextlib.suppress(AssertionError):  # the survivors are named below
                eventually(lambda: not self.descendants(), timeout=self._stop_timeout)
        for survivor in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                faults.append(f"process {survivor.pid} survived: {survivor.cmdline()}")
                survivor.kill()
        self.log.join(PROCESS_S)
        assert not faults, "\n".join([*faults, self.log.tail()])

    def descendants(self):
        """The living processes that tailrace started, orphans included."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._process.children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                younger = process.pid != self.pid and process.create_time() >= self._started
                if younger and process.environ().get(MARK) == self._mark:
                    self._seen.add(process)
        return [process for process in self._seen if is_alive(process)]

    def worker_processes(self):
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if not is_relay(process):
                    found.append(process)
        return found

    @property
    def relay(self):
        """The newest relay's process. `pid` is the keeper's."""
        return relays_of(self.pid)[-1]

    def settled_relay(self):
        """The relay, once the keeper has been sent every change of state that the log has shown.

        A change is logged at once and saved on the loop's next turn. If the relay is killed or frozen in
        between, its successor makes the change again. An answer comes from a later turn than that.
        """
        family, address = wire.socket_address(self.admin_address)
        with socket.socket(family) as client:
            client.settimeout(PROCESS_S)
            client.connect(address)
            client.sendall(wire.get("/livez"))
            assert client.recv(1)
        return self.relay

    def reload(self, *args, env=None, python=sys.executable, cwd=ROOT):
        """Runs `tailrace reload ARGS` to its end."""
        command = [python, "-m", "proxy", "reload", "--admin", self.admin_address, *map(str, args)]
        environ = self._env | (env or {})
        return subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True, timeout=50)

    def wait_log(self, timeout=PROCESS_S, count=1, **fields):
        """The `count`th log line with these fields, earlier lines included."""
        return self.log.wait(timeout, count, **fields)

    def wait_ready(self, timeout=PROCESS_S, count=1):
        """Waits until tailrace listens and its worker has become ready `count` times."""
        self.wait_log(timeout, event="listening")
        return self.wait_log(timeout, count, event="worker_state", state="ready")

    @property
    def address(self):
        return self.wait_log(event="listening")["address"]

    @property
    def admin_address(self):
        return self.wait_log(event="listening")["admin_address"]

    @property
    def url(self):
        return f"http://{self.address}"

    @property
    def admin_url(self):
        return f"http://{self.admin_address}"

    @property
    def returncode(self):
        return self._popen.poll()

    def send_signal(self, number):
        if self._popen.poll() is None:
            # A worker that rewrites its process title loses the mark, so note it while it has a parent.
            self.descendants()
            self._popen.send_signal(number)

    def wait(self, timeout=PROCESS_S):
        """The exit status, once the last log line has been read."""
        status = self._popen.wait(timeout)
        # A killed keeper's relay may hold the pipe open for as long as the test likes.
        self.log.join(PROCESS_S if status >= 0 else 2)
        return status


def managed(folder, script=SERVE, where="{socket}", *, env=None, **settings):
    """The worker is a shell script, with its address in $0."""
    # Any tailrace clears what a dead one left in the same TMPDIR.
    env = {"TMPDIR": str(folder), **(env or {})}
    return TailraceProcess("serve", "--", "sh", "-c", script, where, env=env, **settings)


class ProcessDriver(Driver):
    """It waits in threads, since a FakeWorker needs the loop."""

    def __init__(self, process, worker):
        super().__init__(process.log, worker)
        self.process = process

    async def wait_log(self, count=1, **fields):
        return await asyncio.to_thread(self.process.wait_log, PROCESS_S, count, **fields)

    async def reload(self, *args, **options):
        """Returns the relay that it retired."""
        old = await self.leader()
        ran = await asyncio.to_thread(self.process.reload, *args, **options)
        assert ran.returncode == 0, ran.stderr
        return old

    async def leader(self):
        return psutil.Process((await self.status())["pid"])


@contextlib.asynccontextmanager
async def driven(process, worker=None):
    """Starts a TailraceProcess, and yields its Driver once it is ready."""
    with process:
        tailrace = ProcessDriver(process, worker)
        try:
            await tailrace.wait_listening()
            await tailrace.wait_log(event="worker_state", state="ready")
            yield tailrace
        finally:
            tailrace.close_clients()
    assert not process.log.find(event="internal_error") + process.log.find(event="not_json")


def attached(worker, **settings):
    return driven(TailraceProcess(WORKER_URL=worker.url, **{"DRAIN_TIMEOUT": "1"} | settings), worker)
