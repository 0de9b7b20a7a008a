import pytest

pytest.register_assert_rewrite("tests.chaos.agreement", "tests.chaos.hearing", "tests.chaos.stage")
