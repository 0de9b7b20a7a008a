"""The verdict on the target follows from the readings."""

import pytest

from tests.bench.generator import Reading, Series
from tests.bench.report import summarise
from tests.bench.scenarios import SCENARIOS

CHAT = SCENARIOS["chat"]


def one_second(cpu_us_per_event, events=CHAT.events_per_s):
    series = Series(total=events, count=events, median_ns=1, p99_ns=1)
    return Reading(10**9, cpu_us_per_event * 1000 * events, 1, series, series, series)


@pytest.mark.parametrize(
    ("tailrace", "verdict"),
    [
        ([one_second(22), one_second(24), one_second(90)], "met"),
        ([one_second(10), one_second(25), one_second(25)], "missed"),
        ([one_second(20), one_second(20), one_second(20, events=9000)], "inconclusive"),
    ],
)
def test_target_is_judged_on_the_median_ratio_at_full_pace(tailrace, verdict):
    rounds = [{"nginx": one_second(20), "tailrace": reading} for reading in tailrace]
    assert summarise(CHAT, rounds, window_s=1, machine="").target == verdict
