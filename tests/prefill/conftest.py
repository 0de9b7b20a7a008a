import pytest

from tests.prefill.phases import ANSWER, PREFILLED, address_of
from tests.support.fake_worker import FakeWorker


@pytest.fixture
async def prefiller():
    async with FakeWorker() as fake:
        fake.script = PREFILLED
        yield fake


@pytest.fixture
async def split(prefiller, start, worker):
    """As `start`, with `prefiller` allowed and both workers answering."""
    worker.script = ANSWER
    return lambda **settings: start(**{"PREFILL_ALLOW": address_of(prefiller)} | settings)
