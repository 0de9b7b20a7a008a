import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from proxy.cli import main
from tests.console.commands import Ran, Streams
from tests.support.blocking import admin, status
from tests.support.process import managed
from tests.support.waiting import eventually


@pytest.fixture
def run(monkeypatch, capsys):
    """`run(address, *arguments)` runs a command in this process."""
    for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
        monkeypatch.delenv(name)

    def run(address, *arguments):
        monkeypatch.setenv("TAILRACE_ADMIN_LISTEN", address)
        return Ran(main(arguments), *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def shared_process():
    with tempfile.TemporaryDirectory(prefix="tailrace-") as name:
        captures = Path(name, "it's here")
        with managed(Path(name), CLIENT_HEADER="X-Team", CAPTURE_DIR=captures) as tailrace:
            tailrace.wait_ready()
            yield tailrace


@pytest.fixture
def served(shared_process):
    """One tailrace for many tests, serving at the start of each."""
    admin(shared_process, "/resume", "POST")
    eventually(lambda: status(shared_process)["ready"])
    return shared_process


@pytest.fixture
def streams(served):
    with closing(Streams(served)) as streams:
        yield streams


@pytest.fixture
def ask(run, served):
    return lambda *arguments: run(served.admin_address, *arguments)
