import pytest

pytest.register_assert_rewrite("tests.abuse.rig")

from tests.abuse.rig import running  # noqa: E402 - must follow the line above


@pytest.fixture(scope="module")
def rig():
    with running(BODY_BUDGET="8MiB", MAX_BODY="4MiB") as shared:
        yield shared
