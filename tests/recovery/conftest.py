import pytest

from tests.support.engine import Engine

pytest.register_assert_rewrite("tests.recovery.rig")


@pytest.fixture
def engine(worker):
    return Engine(worker)


@pytest.fixture
async def tailrace(start):
    return await start(RECOVER="true")
