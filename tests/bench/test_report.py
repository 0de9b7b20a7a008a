"""The verdicts follow from the readings."""

import json

import pytest

from tests.bench import comparisons, loads, shapes
from tests.bench.generator import BenchError, Reading, Series
from tests.bench.report import Report
from tests.bench.rig import check_verdicts

PLANS = dict.fromkeys(("nginx", "tailrace"), loads.steady(shapes.chat, 0.1))


def one_second(cpu_us_per_event, events=256 * 50):
    series = Series(total=events, count=events, median_ns=1, p99_ns=1)
    return Reading(10**9, cpu_us_per_event * 1000 * events, 1, series, series, series)


@pytest.mark.parametrize(
    ("tailrace", "verdict"),
    [
        ([one_second(22), one_second(24), one_second(90)], "met"),
        ([one_second(10), one_second(25), one_second(25)], "missed"),
        ([one_second(20), one_second(20), one_second(20, events=9000)], "inconclusive"),
        (None, "not judged"),
    ],
)
def test_target_is_judged_on_the_median_ratio_at_full_pace(tailrace, verdict):
    report = Report("chat")
    readings = {"nginx": [one_second(20)] * 3} | ({"tailrace": tailrace} if tailrace else {})
    comparisons.add_cpu_per_event(report, PLANS, readings)
    comparisons.judge_against_nginx(report, 1.2)
    assert [target.verdict for target in report.targets] == [verdict]


@pytest.mark.parametrize(
    "fault", [{"outcome": "truncated"}, {"findings": ["long_silence"]}, {"event": "other"}]
)
def test_every_request_must_be_logged_as_clean(fault):
    clean = {"event": "request", "method": "POST", "outcome": "completed", "findings": []}
    check_verdicts(json.dumps(clean), 1)
    with pytest.raises(BenchError, match="no finding"):
        check_verdicts(json.dumps(clean | fault), 1)
