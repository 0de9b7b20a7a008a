"""What the history keeps, groups and lets go."""

import itertools
import os
import random
import re

import pytest

from proxy.exchange import EXPLANATIONS, Exchange
from proxy.report.accounts import account_of, recent_failures
from proxy.report.history import STEP_S, STEPS, ChartSeries, History
from proxy.report.ring import Ring
from proxy.runtime.activity import Activity
from proxy.worker.lifecycle import StateChange
from tests.support.process import ROOT

CUT = {"outcome": "truncated", "reason": "upstream_closed"}


@pytest.fixture
def descriptor():
    os_descriptor = os.memfd_create("history")
    yield os_descriptor
    os.close(os_descriptor)


@pytest.fixture
def history(descriptor):
    history = History(descriptor, Activity(), list)
    history.set_leading(True)
    return history


def note(history, prefix, count=1, **fields):
    for number in range(count):
        history.note(Exchange(f"{prefix}{number}", 0.0, **{"outcome": "completed"} | fields))


def rows(history):
    return [(row["request_id"], row["count"]) for row in recent_failures(history, [])["recent_failures"]]


@pytest.mark.parametrize("size", [1, 250, 600])
def test_a_ring_has_exactly_its_latest_lines(descriptor, size):
    ring, written, rng = Ring(descriptor, 0, size), [], random.Random(size)
    numbers = itertools.count()
    for _ in range(40):
        lines = [b"%d" % next(numbers) * rng.randint(1, 9) for _ in range(rng.choice([1, 7, 250, 300]))]
        ring.extend(lines)
        written += lines
        assert list(itertools.chain(*ring.pages())) == written[::-1][:size]
        assert (len(ring), ring.oldest()) == (len(written[-size:]), written[-size:][0])


def test_lines_that_overfill_a_page_do_not_spill_into_the_next_ring(descriptor):
    ring = Ring(descriptor, 0, 10)
    ring.extend([b"x" * 900_000] * 9 + [b"y" * 3_000_000, b"last"])
    assert next(itertools.chain(*ring.pages())) == b"last"
    assert os.fstat(descriptor).st_size <= ring.end


async def test_the_last_ten_thousand_are_kept_and_the_last_thousand_failures_apart(history):
    note(history, "cut", 1001, **CUT)
    note(history, "fine", 10_001)
    found = {name: len(await history.find(name)) for name in ("cut0", "cut1", "fine0", "fine1", "fine10000")}
    assert found == {"cut0": 0, "cut1": 1, "fine0": 0, "fine1": 1, "fine10000": 1}
    assert (history.reach("requests").count, history.reach("failures").count) == (10_000, 1000)


async def test_memory_stops_growing_and_the_longest_texts_are_all_kept(history, descriptor):
    texts = dict.fromkeys(("client", "user_agent", "path", "model", "response_id"), "\x01" * 256)
    note(history, "a", 10_500, **texts)
    taken = os.fstat(descriptor).st_blocks
    note(history, "b", 10_500, **texts)
    assert os.fstat(descriptor).st_blocks <= taken * 1.01
    assert await history.find("b500")


@pytest.mark.parametrize(
    "flood",
    [
        {"outcome": "rejected", "reason": "not_ready"},
        {"outcome": "http_error", "reason": "worker_4xx"},
        {"outcome": "cancelled", "reason": "client_closed"},
        {"findings": ["done_missing"]},
    ],
)
async def test_a_flood_of_one_thing_takes_one_row_and_pushes_no_failure_out(history, flood):
    note(history, "cut", **CUT)
    note(history, "loop", findings=["output_loop", "done_missing"])
    note(history, "flood", 12_000, **flood)
    assert rows(history) == [("flood11999", 12_000), ("loop0", 1), ("cut0", 1)]
    assert all([await history.find(name) for name in ("cut0", "loop0", "flood2001")])


async def test_refusals_push_out_no_sound_request(history):
    note(history, "fine")
    note(history, "flood", 12_000, outcome="rejected", reason="overloaded")
    assert await history.find("fine0")


def test_a_rare_finding_and_a_mass_of_cuts_are_listed_one_by_one(history):
    for number in range(25):
        note(history, f"loop{number}-", findings=["output_loop"])
        note(history, "fine", 20)
    note(history, "cut", 25, outcome="truncated", reason="unfinished", findings=["finish_missing"])
    assert [count for _, count in rows(history)] == [1] * 50


def test_a_new_finding_shows_beside_one_that_every_request_has(history):
    note(history, "usual", 100, findings=["done_missing"])
    note(history, "new", findings=["done_missing", "text_garbled"])
    assert rows(history) == [("new0", 1), ("usual99", 100)]


async def test_an_id_is_matched_whole(history):
    note(history, "ab", response_id='c"d', trace_id="t")
    assert [len(await history.find(one)) for one in ("ab0", 'c"d', "ab", "c", "t")] == [1, 1, 0, 0, 0]


def test_the_series_holds_a_quarter_of_an_hour():
    series = ChartSeries()
    for second in range(2000):
        series.at(second).events += 1
    points = series.describe(1999)["points"]
    assert [point["events"] for point in points] == [STEP_S] * STEPS
    assert len(series.take()) == STEPS


def test_every_documented_outcome_and_reason_has_a_cause_and_a_fix():
    def section(page, title):
        return (ROOT / "docs" / page).read_text().partition(f"## {title}")[2].partition("\n## ")[0]

    outcomes = section("findings.md", "Outcomes")
    refusals = re.findall(r"(?m)^\| [\d, ]+ \| `(\w+)`", section("relay.md", "Refusals"))
    documented = {
        f"{outcome}/{reason}"
        for outcome, reasons in re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", outcomes)
        for reason in re.findall(r"`(\w+)`", reasons)
    }
    assert documented | {"completed", *(f"rejected/{reason}" for reason in refusals)} == EXPLANATIONS.keys()


@pytest.mark.parametrize("recovery", [None, "unsupported"])
def test_recovery_is_advised_only_where_it_is_off(recovery):
    [told] = account_of(0, Exchange("a", 0.0, recovery=recovery, **CUT), [])["explanations"]
    assert ("worker's output" in told["fix"], "RECOVER" in told["fix"]) == (True, recovery is None)


KILLED = StateChange("stopping", 105, "exit", "It was ended by signal 9.")
LIFE = [
    StateChange("ready", 10, None, "It answers."),
    KILLED,
    StateChange("backoff", 106, "exit", "It waits."),
    StateChange("starting", 107, "exit", "It loads."),
    StateChange("ready", 160, None, "It answers."),
]


@pytest.mark.parametrize(
    ("ended_at", "ending", "told"),
    [
        (104.9, CUT, KILLED.evidence),
        (105.1, CUT, KILLED.evidence),
        (130, {"outcome": "rejected", "reason": "not_ready"}, KILLED.evidence),
        (50, CUT, None),
        (200, CUT, None),
        (104.9, {"outcome": "cancelled", "reason": "client_closed"}, None),
    ],
)
def test_a_request_is_tied_only_to_what_the_worker_did_around_it(ended_at, ending, told):
    assert account_of(ended_at, Exchange("a", 0.0, duration_s=3, **ending), LIFE)["worker_then"] == told
