import pytest

from tests.support.deadly import DeadlyEngine


@pytest.fixture
def engine(worker, tmp_path):
    return DeadlyEngine(worker, tmp_path)
