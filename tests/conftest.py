import contextlib
import tempfile
from pathlib import Path

import pytest
import uvloop

pytest.register_assert_rewrite("tests.support")

from tests.support.fake_worker import FakeWorker  # noqa: E402 - must follow the line above
from tests.support.leaks import no_leaks, no_leaks_on_the_loop  # noqa: E402, F401 - fixtures


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def socket_dir():
    """A folder with a short path: a Unix socket's may have 107 bytes, which tmp_path can pass."""
    with tempfile.TemporaryDirectory(prefix="tailrace-") as name:
        yield Path(name)


@pytest.fixture
async def worker(request, socket_dir):
    """A FakeWorker on a Unix socket, or on a port when parametrized indirectly with "tcp"."""
    on_tcp = getattr(request, "param", "unix") == "tcp"
    async with FakeWorker(None if on_tcp else str(socket_dir / "worker.sock")) as fake:
        yield fake


@pytest.fixture
async def start(worker):
    """`await start(MAX_BODY="1KiB")` runs tailrace in this process, attached to `worker`."""
    # Imported late, so that tests of one part do not need the whole service to import.
    from tests.support.inprocess import running

    async with contextlib.AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(running(worker, **settings))


@pytest.fixture
async def tailrace(start):
    return await start()
