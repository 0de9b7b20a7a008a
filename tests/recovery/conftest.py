import pytest

from tests.support.engine import Engine, load_plugin
from tests.support.fake_worker import FakeWorker


@pytest.fixture
def engine(worker):
    return Engine(worker)


@pytest.fixture
def plugin(worker):
    load_plugin(worker)


@pytest.fixture
async def other_engine():
    async with FakeWorker() as other:
        yield Engine(other, seed=1)


@pytest.fixture
async def tailrace(start):
    # Heartbeats keep a client patient, so a test that fails would otherwise wait for ten minutes.
    return await start(RECOVER="true", RECOVER_TIMEOUT=30)
