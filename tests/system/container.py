"""A booted systemd under systemd-nspawn. It has no network, and its writes end with it."""

import functools
import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import waiting
from tests.support.needs import program

CHECKOUT = Path(__file__).parents[2]
PATIENCE_S = 40
# Each look starts a process in the container.
eventually = functools.partial(waiting.eventually, timeout=PATIENCE_S, period_s=0.05)
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class Container:
    def __init__(self, init):
        self._init = init
        self._enter = ["nsenter", f"--target={init.pid}", "--mount", "--uts", "--ipc", "--net", "--pid"]

    def spawn(self, script):
        return subprocess.Popen(
            [*self._enter, "bash", "-euo", "pipefail", "-c", f"cd /src\n{script}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=_ENVIRONMENT,
        )

    def attempt(self, script):
        """Its exit status and output."""
        process = self.spawn(script)
        output, _ = process.communicate()
        return process.returncode, output.strip()

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\nexited with {status}:\n{output}"
        return output

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property={name} {unit}")

    def wait_journal(self, unit, text):
        """What the unit's processes have written since its last start, once that holds this text."""
        command = f"journalctl --output=cat _SYSTEMD_INVOCATION_ID={self.show(unit, 'InvocationID')}"
        eventually(lambda: text in self.run(command), f"{text!r} in the journal")
        return self.run(command)

    def append(self, path, *lines):
        text = "\n".join(lines)
        self.run(f"mkdir -p {Path(path).parent}\ncat >>{path} <<'END'\n{text}\nEND")

    def shorten(self, unit, **seconds):
        lines = [f"{name}={value}" for name, value in seconds.items()]
        self.append(f"/run/systemd/system/{unit}.service.d/times.conf", "[Service]", *lines)
        self.run("systemctl daemon-reload")

    def processes(self, argument):
        """The live processes that have this among their arguments, as the host sees them."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if argument in process.cmdline():
                    found.append(process)
        return found


def _own_cgroups():
    """This process's folders in the hierarchies that systemd tracks processes with."""
    top = Path("/sys/fs/cgroup")
    mounts = {
        "": top if (top / "cgroup.procs").exists() else top / "unified",
        "name=systemd": top / "systemd",
    }
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in mounts and mounts[controllers].is_dir():
            yield mounts[controllers] / path.lstrip("/")


def _remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        Path(folder).rmdir()


def _end(nspawn):
    # The kernel ends every process of a container with its init, and nspawn then cleans up.
    if nspawn.poll() is None:
        for child in psutil.Process(nspawn.pid).children():
            child.kill()
    nspawn.wait(PATIENCE_S)


@contextmanager
def booted(root):
    name = f"tailrace-test-{os.getpid()}"
    command = [
        program("systemd-nspawn"),
        *("--boot", "--quiet", "--register=no", "--keep-unit", "--console=pipe", "--link-journal=no"),
        *("--private-network", "--volatile=overlay", "--hostname=localhost"),
        *(f"--machine={name}", f"--directory={root}", f"--bind-ro={CHECKOUT}:/src"),
    ]
    with ExitStack() as stack:
        # With --keep-unit, nspawn takes over the cgroup that it starts in.
        for parent in _own_cgroups():
            # One name for both hierarchies, or nspawn copies one's folder into the other.
            cgroup = parent / name
            cgroup.mkdir()
            stack.callback(_remove_cgroup, cgroup)
            command = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs", *command]
        nspawn = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=_ENVIRONMENT)
        stack.callback(_end, nspawn)

        def init():
            assert nspawn.poll() is None, "systemd-nspawn exited"
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(nspawn.pid).children()
                return next((child for child in children if child.name() == "systemd"), None)

        container = Container(eventually(init, "the container's init"))
        eventually(
            lambda: container.attempt("systemctl is-system-running")[1] in ("running", "degraded"), "the boot"
        )
        yield container
