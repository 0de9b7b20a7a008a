"""`tailrace status`, once and watched."""

import json
import re
import signal
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.admin.words import with_words
from proxy.console.screen import UNLIMITED, screen
from proxy.console.show import worker_state
from proxy.console.terminal import Column, ScreenSize, cells, labelled, table
from proxy.worker.lifecycle import StateChange
from proxy.worker.nvml import Reading
from tests.console.commands import HOSTILE, Command, is_plain, on_one_line
from tests.support import wire
from tests.support.blocking import reload, send, status
from tests.support.waiting import eventually


@pytest.fixture
def busy(served, streams):
    """A real /status, with its rows multiplied."""
    send(served.address, "GET", "/nowhere").close()
    streams.open("seed")
    document = eventually(lambda: (found := status(served))["recent_failures"] and found)
    row = document["requests"][0]
    document["requests"] = [row | {"request_id": f"{n:032x}", "client": f"team-{n}"} for n in range(40)]
    document["callers"] = [document["callers"][0] | {"client": f"team-{n}"} for n in range(40)]
    document["recent_failures"] = [document["recent_failures"][0] | {"request_id": "wrong"}] * 9
    document["gpus"] = [asdict(Reading(str(n), "GPU-a", "H100", utilization_ratio=0.5)) for n in range(8)]
    return document | {"live": 40, "gpu_problem": None}


def test_status_shows_the_live_requests_with_their_events(served, streams, ask):
    streams.open("first", "chat")
    streams.open("second", "evals")
    ran = ask("status")
    assert (ran.status, ran.err) == (0, "")
    assert f"tailrace {status(served)['version']} at {served.admin_address}" in ran.out
    assert re.search(r"State +serving\nWorker +ready for ", ran.out)
    assert re.search(r"Slots +2 of \d+ in use, 0 of \d+ queued", ran.out)
    assert "chat: 1, evals: 1" in ran.out
    assert re.search(r"(?m)^second +evals +[\d.]+s +worker +[1-9]\d* +[\d.]+s +stub +/v1/chat", ran.out)
    assert json.loads(ask("status", "--json").out)["settings"]["TAILRACE_CLIENT_HEADER"] == "X-Team"


def test_the_screen_fits_any_terminal_and_counts_what_it_leaves_out(busy):
    for size in [ScreenSize(columns, lines) for columns in (1, 12, 40, 80, 200) for lines in range(1, 80)]:
        lines = screen(with_words(busy), "here:1", size)
        assert len(lines) <= size.lines
        assert max(map(cells, lines)) <= size.columns
        if size.columns >= 80:
            for noun, start, total in [
                ("live request", "000", 40),
                ("GPU", "GPU ", 8),
                ("failure", "wrong", 9),
            ]:
                left_out = re.search(rf"Not shown:.*?(\d+) {noun}", lines[-1])
                shown = sum(line.startswith(start) for line in lines)
                assert shown + int(left_out[1] if left_out else 0) == total
    usual = "\n".join(screen(with_words(busy), "here:1", ScreenSize(80, 23)))
    assert busy["requests"][5]["request_id"] in usual
    assert re.search(r"team-\d: 1, and 3\d more", usual)
    assert "Not shown" not in "".join(screen(with_words(busy), "here:1", UNLIMITED))


def test_a_drain_hides_none_of_the_workers_troubles(busy):
    busy |= {"draining": ["operator"], "drain_phase": "drained", "gpu_problem": "The driver is silent."}
    busy["worker"] |= {
        "state": "blocked",
        "reason": "gpu_lost",
        "evidence": "Gone.",
        "restart_problem": "No.",
    }
    busy["gpus"][7] |= {"lost": True, "fault": "it fell off", "xids": {"79": 1}}
    shown = on_one_line("\n".join(screen(with_words(busy), "here:1", ScreenSize(80, 23))))
    for part in ["DRAINED (operator)", "blocked (gpu_lost)", "Gone.", "restart failed: No.", "is silent."]:
        assert part in shown
    assert "GPU 7 LOST: it fell off, Xid 79 x1" in shown


def test_a_crashs_error_is_shown_whole_and_once_in_80_columns(busy):
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    crash = StateChange("stopping", 0, "exit", "The worker exited with status 1.", error)
    history = [asdict(crash) | {"evidence": crash.private_evidence}]
    for present in ("Starting the worker.", f"The next start is in 1 s. Its last error: {error}"):
        busy["worker"] |= {"evidence": present, "history": history}
        shown = on_one_line("\n".join(screen(with_words(busy), "here:1", ScreenSize(80, 23))))
        assert (shown.count(error), "Last failure" in shown) == (1, error not in present)


@pytest.mark.parametrize(
    ("longest_s", "quiet_s", "ready_s", "stall_timeout", "warns"),
    [
        (20, 20, 500, "120", True),
        (100, 500, 500, "120", True),
        (8, 500, 500, "120", False),
        (8, 500, 500, "5s", False),
        (100, 500, 500, "20m", False),
        (100, 500, 3, "120", False),
        (20, 0, 500, "120", False),
        (None, 500, 500, "120", False),
    ],
    ids=["all", "unanswered", "prefill", "impatient", "patient", "new worker", "others flow", "none owed"],
)
def test_silence_is_a_problem_only_if_it_is_long_and_on_every_stream(
    busy, longest_s, quiet_s, ready_s, stall_timeout, warns
):
    series = busy["series"]
    series["points"] = [{"at": series["now"] - quiet_s - series["step_s"], "events": 9, "outcomes": {}}]
    busy["longest_silence_s"] = longest_s
    busy["worker"]["at"] = series["now"] - ready_s
    busy["settings"]["TAILRACE_WORKER_STALL_TIMEOUT"] = stall_timeout
    shown = on_one_line("\n".join(screen(with_words(busy), "here:1", UNLIMITED)))
    assert ("Problem Every stream is silent: None has had output for" in shown) == warns


def test_a_relays_crash_is_told_for_a_quarter_of_an_hour_and_so_is_a_problem_of_the_history(busy):
    def shown(*ages_s, problem=None):
        crashes = [{"at": busy["series"]["now"] - age_s, "lost": 2} for age_s in ages_s]
        document = busy | {"history": {"relay_crashes": crashes, "problem": problem}}
        return on_one_line("\n".join(screen(with_words(document), "here:1", UNLIMITED)))

    assert "crashed: It was replaced 30s ago. That cut at least 2 requests" in shown(30.5, 901)
    assert "replaced 2 times, the last 30s ago. That cut at least 4 requests" in shown(30.5, 899)
    assert "crashed" not in shown(901)
    assert "The history has a problem: The disk is full." in shown(problem="The disk is full.")


def test_a_reason_that_repeats_its_state_is_left_out():
    shown = [worker_state({"state": state, "reason": "idle"}) for state in ("idle", "starting")]
    assert shown == ["idle", "starting (idle)"]


def test_no_text_in_the_document_can_drive_the_terminal_or_forge_a_line(busy):
    def poisoned(value):
        if isinstance(value, dict):
            return {key: poisoned(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [poisoned(inner) for inner in value]
        return HOSTILE * 5 if isinstance(value, str) else value

    for size in (ScreenSize(80, 200), UNLIMITED):
        lines = screen(poisoned(with_words(busy)), "here:1", size)
        assert all(line.isprintable() for line in lines)
        assert sum(line.startswith("State") for line in lines) == 1


def test_wide_and_combining_characters_keep_the_columns():
    rows = [["团队", "x"], ["e\u0301", "x"], ["团队团队", "x"]]
    lines = table([Column("A", least=6), Column("B")], rows, 8)
    assert lines == ["A      B", "团队   x", "e\u0301      x", "团...  x"]


@given(st.text(list(f"{HOSTILE}团e\u0301\ufe0f")), st.integers(8, 40))
def test_wrapped_text_stays_beside_its_label(text, width):
    first, *rest = labelled("Cause ", text, width)
    assert all(line.isprintable() and cells(line) <= width for line in [first, *rest])
    assert all(line.startswith(" " * 6) for line in rest)


def test_a_locale_without_utf8_gets_escapes_in_straight_columns(served, streams):
    streams.open("plain", "chat", model=HOSTILE)
    streams.open("wide", "团队")
    with Command(served.admin_address, "status", size=(200, 24), env={"PYTHONIOENCODING": "ascii"}) as ran:
        assert ran.finish() == 0
    assert (ran.output.isascii(), is_plain(ran.output), r"\u56e2" in ran.output) == (True, True, True)
    rows = [line for line in ran.output.splitlines() if line.startswith(("plain", "wide"))]
    assert rows[0].index(" worker ") == rows[1].index(" worker ")


def test_watch_goes_on_through_a_reload_and_a_freeze_and_leaves_the_terminal_as_it_was(served, streams):
    streams.open("watched")
    with Command(served.admin_address, "status", "--watch", size=(80, 24)) as watch:
        watch.expect_screen(lambda text: "watched" in text)
        relay = served.relay
        relay.suspend()
        try:
            assert "watched" not in "".join(watch.expect_screen(lambda text: "NO ANSWER" in text))
        finally:
            relay.resume()
        reload(served)
        watch.expect_screen(lambda text: "watched" in text and "1 old relay" in text)
        watch.resize(40, 6)
        lines = watch.expect_screen(lambda text: len(text.splitlines()) == 5)
        assert (max(map(len, lines)), lines[-1][:9]) == (40, "Not shown")
        watch.process.send_signal(signal.SIGINT)
        assert watch.finish() == 0
        assert watch.modes() == watch.modes_before
        assert set(re.findall(r"\x1b\[\W?\d*\w", watch.output)) == {"\x1b[H", "\x1b[2K", "\x1b[J"}


def test_watch_prints_plain_screens_into_a_pipe_until_that_is_closed(served):
    with Command(served.admin_address, "status", "--watch") as watch:
        watch.until(lambda: watch.output.count("State    serving") > 1)
        assert is_plain(watch.output)
        watch.stop_reading()
        assert watch.process.wait(30) == 1


def test_watch_as_json_reports_an_outage_on_each_line():
    with wire.reserved_address() as address, Command(address, "status", "--watch", "--json") as watch:
        watch.until(lambda: watch.output.count("\n") > 1)
    for line in watch.output.splitlines()[:2]:
        assert "No tailrace answers" in json.loads(line)["error"]["message"]
