"""The status page in a real browser, in front of a real tailrace and its stub worker."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import tempfile
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from zoneinfo import ZoneInfo

import psutil
import pytest

from proxy.exchange import DRAIN_CUT, EXPLANATIONS
from proxy.observe.rules import RULES
from tests.page.browser import ENTER, TAB, chromium
from tests.page.page import CALLER, EVENTS, ID, SILENT, WAITING, opened
from tests.support import alterations
from tests.support.blocking import admin, reload, send, status
from tests.support.deadly import DeadlyEngine, asking
from tests.support.process import ROOT, SERVE, STUB, TailraceProcess, managed
from tests.support.stub_worker import COMMAND
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("page")

GIB = 2**30
CARD = {"uuid": "GPU-aaaaaaaa", "name": "Stand-in", "used": 60 * GIB, "total": 80 * GIB, "pids": []}
CARD |= {"percent": 93, "celsius": 61, "milliwatts": 412_000, "ecc": [0, 0]}
MUTE_CARD = {"uuid": "GPU-bbbbbbbb", "name": "Mute", "pids": []}
ENDLESS = {"max_tokens": 100_000, "pace": 0.05}
MARKUP = "<img/src=x/onerror=alert(1)><b>&amp;\"'`x`"
CANCEL = "#requests [data-action=cancel]"
# A request whose body never comes is live, and takes no slot.
UPLOADING = {"unsent": 1}


def set_card(folder, **values):
    draft = folder / "draft"
    draft.write_text(json.dumps([CARD | values, MUTE_CARD]))
    draft.replace(folder / "cards.json")


def with_gpus(folder, script=SERVE, **settings):
    set_card(folder)
    env = {"PYTHONPATH": str(ROOT / "tests/worker/stand_in_nvml"), "STAND_IN_NVML": f"{folder}/cards.json"}
    return managed(
        folder,
        script,
        alter_relay=alterations.quick_gpus,
        env=env,
        CLIENT_HEADER="X-Team",
        GPUS="0,1",
        **settings,
    )


def told(name):
    explanation = EXPLANATIONS.get(name) or RULES[name]
    return f"Cause{explanation.cause}Fix{explanation.fix}".replace("`", "")


def number(text):
    return float(text.replace(",", ""))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="tailrace-") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def served(folder):
    with with_gpus(folder, MAX_INFLIGHT=3, CAPTURE_DIR=folder / "captures") as tailrace:
        tailrace.wait_ready()
        yield tailrace


@pytest.fixture
def page(browser, served, folder):
    """Each test also shows that the page leaves the console empty."""
    eventually(lambda: status(served)["live"] == 0)
    with opened(browser, served) as page:
        page.wait_text("#state", "worker ready")
        yield page
    set_card(folder)
    admin(served, "/resume", "POST")
    assert browser.console() == []


def start(page, *request_ids, **fields):
    """One after another, so that their order is known."""
    before, clients = page.column("requests", ID), []
    for count, request_id in enumerate(request_ids, 1):
        clients.append(page.ask(request_id, **(fields or ENDLESS)))
        page.wait_column("requests", ID, [*before, *request_ids[:count]])
    return clients


def cancel(page, request_id):
    eventually(lambda: admin(page.tailrace, f"/cancel?id={request_id}", "POST")[0] == 200)
    page.tailrace.wait_log(request_id=request_id)


def test_the_version_time_zone_and_gpus_are_shown_and_what_a_card_does_not_report_is_blank(page):
    full = ["0: Stand-in", "60.0 of 80.0 GiB", "93%", "61 °C", "412 W", "none seen"]
    page.wait(lambda: page.rows("gpus"), [full, ["1: Mute", "", "", "", "", "none seen"]])
    assert page.browser.text("#version") == f"Version {version('tailrace')}."
    for zone, words in [("Asia/Kolkata", "UTC+5:30"), ("UTC", "UTC")]:
        page.browser.devtools("Emulation.setTimezoneOverride", timezoneId=zone)
        page.wait_text("#zone", f"Times are in {words}.")


def test_what_a_crash_would_do_is_said_only_with_recovery_on(page):
    page.wait_text("#recovery", "")
    try:
        reload(page.tailrace, "RECOVER=true")
        page.wait_words("#recovery", "Recovery: Only plain chat and completions text can be continued.")
        assert "as after tailrace restart." in page.browser.text("#recovery")
    finally:
        reload(page.tailrace, "RECOVER=")
    page.wait_text("#recovery", "")


def test_a_silent_gpu_driver_is_named_and_leaves_no_old_readings(page, folder):
    page.wait_words("#gpus", "Stand-in")
    set_card(folder, hangs=True)
    page.wait_words("#gpus", "The GPU driver has not answered")
    assert "The GPU driver has not answered" in page.browser.text("#alerts")
    assert page.rows("gpus") == []
    set_card(folder)
    page.wait_text("#alerts", "")


def test_live_requests_show_their_progress_and_can_be_listed_by_caller(page):
    phases = {"worker": ENDLESS, "first token": {"pace": 30}, "client": {"max_tokens": 10**7}}
    phases |= {"queue: all slots are taken": {}, "upload": UPLOADING}
    for count, fields in enumerate(phases.values(), 1):
        page.ask(f"r{count}", b"odd" if count % 2 else b"even", **fields)
        page.wait_column("requests", WAITING, [*phases][:count])
    streaming, *_, uploading = page.rows("requests")
    assert streaming[:4] == ["r1", "odd", "stub", "/v1/completions"]
    page.wait(lambda: number(page.rows("requests")[0][EVENTS]) > number(streaming[EVENTS]))
    assert re.fullmatch(r"[\d.]+ m?s", page.rows("requests")[0][SILENT])
    assert (uploading[EVENTS], uploading[SILENT]) == ("", "")
    assert page.browser.text("#slots") == "3 of 3 slots, 1 of 1,024 queued"
    assert page.rows("callers") == [["odd", "3", "0", "2", "0"], ["even", "2", "1", "1", "0"]]
    page.click("#callers [data-client=even]")
    page.wait_column("requests", ID, ["r2", "r4"])
    assert page.browser.text("#live") == "2 of 5, from even"
    page.click("#all-callers")
    page.wait_column("requests", ID, ["r1", "r2", "r3", "r4", "r5"])


@pytest.mark.parametrize("request_id", ["a/b?c#d%2F&+", ".."])
def test_cancel_ends_its_own_row_and_no_other_with_that_id(page, request_id):
    for count, caller in enumerate([b"team", b"team", b"other"], 1):
        page.ask(request_id, caller, **ENDLESS)
        page.wait_column("requests", ID, [request_id] * count)
    first, _, third = (row["key"] for row in status(page.tailrace)["requests"])
    question = page.confirm("#requests tr:nth-child(2) [data-action=cancel]")
    assert question == f"Cancel the request {request_id} from team?"
    assert page.failure(request_id) == (
        f"cancelled/operator An operator cancelled this request.{told('cancelled/operator')}"
    )
    page.wait_column("requests", CALLER, ["team", "other"])
    assert [row["key"] for row in status(page.tailrace)["requests"]] == [first, third]
    page.click("#failures button")
    page.wait_words("#accounts", "3 requests have this id.")
    assert [text.split()[0] for text in page.texts("article > :first-child")] == [
        "open",
        "open",
        "cancelled/operator",
    ]


def test_a_tapped_caller_brings_its_requests_into_view_and_all_of_them_can_be_cancelled(page):
    for count, caller in enumerate([b"a&b", b"kept", b"a&b", b"a&b"], 1):
        page.ask(f"whole-{count}", caller, **ENDLESS)
        page.wait_text("#live", str(count))
    with page.browser.screen(360, 740, touch=True):
        page.browser.tap(*page.reach("#callers [data-client='a&b']"))
        page.wait_column("requests", ID, ["whole-1", "whole-3", "whole-4"])
        page.wait(lambda: 0 < page.place("#live")[1] < page.place("#requests")[1] < 640)
        assert page.browser.run(SIDEWAYS) == page.browser.run(SMALL_TARGETS) == []
    assert page.confirm("#cancel-caller").startswith("Cancel every open request from a&b, queued ones too?")
    page.wait_text("#live", "0 of 1, from a&b")
    assert [row["client"] for row in status(page.tailrace)["requests"]] == ["kept"]


def test_a_request_that_was_looked_up_can_be_cancelled_there(page):
    start(page, "looked-up", "spared")
    page.search("looked-up")
    assert page.confirm("#accounts [data-action=cancel]") == "Cancel the request looked-up from team?"
    page.wait_words("#accounts", "cancelled/operator")
    assert page.texts("#accounts button") == []
    page.wait_column("requests", ID, ["spared"])


def test_an_action_that_is_refused_says_why(page):
    start(page, "gone")
    page.click(CANCEL)
    cancel(page, "gone")
    page.answer(yes=True)
    page.wait_words("#notice", "This request has already ended.")
    [message] = page.browser.console()
    assert "404" in message


def test_an_ended_request_keeps_its_place_until_the_pointer_leaves(page):
    start(page, "above", "aimed-at")
    button = "#requests tr:nth-child(2) [data-action=cancel]"
    page.browser.point_at(*page.reach(button))
    place = page.place(button)
    cancel(page, "above"), cancel(page, "aimed-at")
    page.ask("newcomer", **ENDLESS)
    page.wait_column("requests", WAITING, ["ended", "ended", "worker"])
    assert page.place(button) == pytest.approx(place, abs=1)
    assert re.fullmatch(r"Rows held since \d\d:\d\d:\d\d", page.badge("requests"))
    page.browser.click(button)
    assert page.browser.text("#dialog") == ""
    page.browser.point_at(1, 1)
    page.wait_column("requests", ID, ["newcomer"])
    assert page.badge("requests") == ""


@pytest.mark.parametrize("table", ["callers", "requests", "failures", "groups", "history"])
def test_the_row_under_the_pointer_stays_while_all_around_it_changes(page, table):
    page.ask("refused", path=b"/nowhere")
    start(page, f"{table}-0", **UPLOADING), cancel(page, f"{table}-0")
    page.wait_column("requests", ID, [])
    leaving = start(page, "a", "b", **UPLOADING)
    page.search("refused")
    row = f"#{table} tr:first-child"
    page.browser.point_at(*page.reach(row))
    page.wait(lambda: page.badge(table).startswith("Rows held"))
    page.browser.run("window.aimedAt = document.querySelector(arguments[0])", row)
    place = page.place(row)

    def assert_in_place():
        assert page.browser.run("return aimedAt === document.querySelector(arguments[0])", row)
        assert page.place(row) == pytest.approx(place, abs=1)

    coming = [page.ask(f"{table}-{count}", b"busy%d" % (count % 3), **UPLOADING) for count in range(1, 10)]
    page.wait_text("#live", "11")
    assert_in_place()
    cancel(page, f"{table}-1")
    for client in [*leaving, *coming]:
        client.close()
    page.wait_text("#live", "0")
    assert_in_place()
    for action, pill in [("/drain", "drained"), ("/resume", "")]:
        admin(page.tailrace, action, "POST")
        page.wait_text("#drain-state", pill)
        assert_in_place()
    page.browser.run("steadily(() => ACTIONS.close({panel: 'found'}))")
    assert_in_place()
    if table == "failures":
        assert page.badge(table).endswith(", 1 more to show")
        page.browser.point_at(1, 1)
        page.wait(lambda: page.texts("#failures button")[:2], ["failures-1", "failures-0"])


@pytest.mark.parametrize("actions", [("/drain", "/resume"), ("/resume", "/drain")])
def test_a_row_stays_as_an_alert_comes_or_goes_on_a_page_too_short_to_scroll(page, actions):
    def take(action):
        admin(page.tailrace, action, "POST")
        page.wait(lambda: bool(page.browser.text("#alerts")), action == "/drain")

    with page.browser.screen(1200, 3000):
        start(page, "steady")
        take(actions[0])
        page.browser.point_at(*page.reach(CANCEL))
        place = page.place(CANCEL)
        take(actions[1])
        assert page.place(CANCEL) == pytest.approx(place, abs=1)


def test_the_keyboard_focus_holds_its_row_and_survives_the_request(page):
    start(page, "before", "focused")
    page.browser.run("document.querySelector('#requests tr:nth-child(2) button').focus()")
    page.browser.press(TAB)
    place = page.place(":focus")
    cancel(page, "before"), cancel(page, "focused")
    page.wait_column("requests", WAITING, ["ended", "ended"])
    assert page.texts("#requests tr:nth-child(2) :focus") == ["Cancel"]
    assert page.place(":focus") == pytest.approx(place, abs=1)
    page.browser.press(ENTER)
    assert page.browser.text("#dialog") == ""
    page.look_away()
    page.wait_column("requests", ID, [])


def test_selected_text_outlives_its_request(page):
    start(page, "kept")
    page.browser.run("getSelection().selectAllChildren(document.querySelector('#requests tr').cells[1])")
    cancel(page, "kept")
    page.wait_column("requests", WAITING, ["ended"])
    assert page.browser.run("return String(getSelection())") == "team"


def test_a_touch_holds_the_rows_for_a_while_and_not_for_ever(page):
    with page.browser.screen(360, 740, touch=True):
        start(page, "upper", "touched")
        # Far from any button, since the browser moves a tap onto one that is near.
        cell = f"#requests tr:nth-child(2) td:nth-child({EVENTS + 1})"
        page.browser.run("addEventListener('click', ({target}) => { window.tapped = target.tagName; })")
        page.browser.tap(*page.reach(cell))
        assert eventually(lambda: page.browser.run("return window.tapped")) == "TD"
        place = page.place(cell)
        # The hold must not run out on a slow machine before it has been seen.
        assert page.browser.run("const until = touch.until; touch.until += 1e6; return isFinite(until)")
        cancel(page, "upper")
        page.wait_column("requests", WAITING, ["ended", "worker"])
        assert page.place(cell) == pytest.approx(place, abs=1)
        page.browser.run("touch.until -= 1e6 + TOUCH_HOLD_MS")
        page.wait_column("requests", ID, ["touched"])


def test_drain_asks_first_becomes_drained_and_resume_undoes_it(page):
    [client] = start(page, "last-one")
    page.click("#drain")
    assert page.answer(yes=False) == (
        "Drain tailrace? New and queued requests are refused at once. "
        "Those at the worker then have 120 s (DRAIN_TIMEOUT) to finish, and are cut after that."
    )
    settings = {"TAILRACE_DRAIN_DELAY": "5", "TAILRACE_DRAIN_TIMEOUT": "1m30s"}
    delayed = page.browser.run("return drainQuestion(arguments[0])", {"settings": settings})
    assert "refused after 5 s (DRAIN_DELAY). Those at the worker then have 1m30s (" in delayed
    assert admin(page.tailrace, "/readyz")[0] == 200
    page.confirm("#drain")
    page.wait_text("#drain-state", "draining")
    assert admin(page.tailrace, "/readyz")[0] == 503
    client.close()
    page.wait_text("#drain-state", "drained")
    assert page.browser.run("return document.title") == "tailrace: drained, worker ready"
    page.click("#resume")
    page.wait_text("#drain-state", "")
    assert admin(page.tailrace, "/readyz")[0] == 200


def test_restart_replaces_the_worker_and_the_history_tells_of_it(page):
    before = status(page.tailrace)["worker"]["pid"]
    page.confirm("#restart")
    page.wait_text("#restarts", "restarts: 1 operator")
    page.tailrace.wait_ready(count=2)
    page.wait_text("#state", "worker ready")
    after = status(page.tailrace)["worker"]
    assert after["pid"] != before
    assert [row[1:] for row in page.rows("history")] == [
        [change["state"], change["evidence"]] for change in after["history"]
    ]


def test_a_drain_hides_no_blocked_worker_and_only_a_confirmed_action_unblocks_it(page, folder):
    admin(page.tailrace, "/drain", "POST")
    set_card(folder, lost=True)
    page.wait_text("#state", "worker blocked")
    assert page.browser.text("#drain-state") == "drained"
    cause = status(page.tailrace)["worker"]["evidence"]
    assert "GPU 0 is lost" in cause
    assert cause in page.browser.text("#alerts")
    page.click("#resume")
    page.wait_text("#drain-state", "")
    # As when someone else has resumed since the page last heard.
    page.browser.run("return ACTIONS.resume()")
    page.click("#unblock")
    assert cause in page.answer(yes=False)
    assert status(page.tailrace)["worker"]["state"] == "blocked"
    page.confirm("#unblock")
    page.wait_text("#state", "worker ready")


def test_a_finding_comes_with_its_meaning_cause_and_fix(page):
    page.ask("one-of-two", n=2)
    findings = page.tailrace.wait_log(request_id="one-of-two")["findings"]
    assert findings
    for name in findings:
        assert f"{name} {RULES[name].meaning}".replace("`", "") + told(name) in page.failure("one-of-two")


def test_a_failure_with_an_empty_caller_header_is_named_by_its_address(page):
    page.ask("nameless", b"", n=2)
    page.wait(lambda: "nameless127.0.0.1stub" in page.column("failures", 1))


def test_the_search_tells_all_about_a_request_by_either_id(page):
    page.ask("sought", b"evals", n=2, temperature=0.25, seed=7)
    page.tailrace.wait_log(request_id="sought")

    def account():
        return json.loads(admin(page.tailrace, "/requests?id=sought")[1])["requests"][0]

    capture = eventually(lambda: (one := account()["capture"]) and one["curl"] and one)
    page.search("sought")
    assert page.texts(".request dd")[:3] == ["sought", "cmpl-stub", "evals"]
    assert page.texts(".timeline dd") == [step["what"] for step in account()["timeline"]]
    sampling = dict(zip(page.texts(".sampling dt"), page.texts(".sampling dd"), strict=True))
    assert sampling == {"n": "2", "temperature": "0.25", "seed": "7"}
    assert told("truncated/unfinished") in page.texts("#accounts .told")[0]
    assert page.texts(".worker dd")[0].startswith("ready ")
    assert page.texts(".capture :is(dd, pre)") == [capture["request"], capture["response"], capture["curl"]]
    page.search("cmpl-stub")
    assert page.texts(".request dd")[0] == "sought"
    message = json.loads(admin(page.tailrace, "/requests?id=unheard-of")[1])["error"]["message"]
    assert page.search("unheard-of") == message
    page.search('"id": "sought",')
    assert page.texts(".request dd")[0] == "sought"
    page.search("< X-Request-Id: sought")
    assert page.texts(".request dd")[0] == "sought"
    assert ["404" in logged for logged in page.browser.console()] == [True]
    assert not page.browser.run("byId('wanted').value = '  '; return byId('search').checkValidity()")


def finish(page, request_id, caller, **fields):
    page.ask(request_id, caller, **fields)
    page.tailrace.wait_log(request_id=request_id)


def test_an_account_taller_than_a_phone_is_shown_from_its_start(page):
    finish(page, "tall", b"team", n=2)
    page.failure("tall")
    with page.browser.screen(360, 600, touch=True):
        page.browser.tap(*page.reach("#failures [data-id=tall]"))
        page.wait_words("#accounts", "truncated/unfinished")
        assert page.browser.run(UNCOVERED, "#found h2")


def test_the_history_is_searched_by_caller_user_outcome_and_finding(page):
    finish(page, "ann-1", b"shared", user="ann")
    finish(page, "bob-1", b"shared", user=MARKUP)
    finish(page, "ann-2", b"shared", user="ann", n=2)
    finish(page, "ann-3", b"apart", user="ann")
    page.find(["ann-2", "bob-1", "ann-1"], client=" shared ")
    assert page.browser.text("#matches-range").endswith(", 3 found")
    page.find(["ann-3", "ann-2", "ann-1"], user="ann")
    page.find(["ann-1"], client="shared", user="ann", outcome="completed")
    [finding, *_] = page.tailrace.wait_log(request_id="ann-2")["findings"]
    page.find(["ann-2"], client="shared", finding=finding)
    assert finding in page.rows("matches")[0][6]
    page.find(["bob-1"], user=MARKUP)
    assert page.rows("matches")[0][2:4] == ["shared", MARKUP]
    page.click("#matches .id")
    page.wait(lambda: MARKUP in page.texts(".request dd"))
    assert page.texts("img, b") == []
    with page.browser.screen(360, 740, touch=True):
        assert page.browser.run(SIDEWAYS) == page.browser.run(SMALL_TARGETS) == []
    page.click("#matches-panel [data-action=close]")
    assert page.browser.text("#matches-panel") == ""


def test_one_minute_in_the_browsers_zone_finds_what_was_open_then(page):
    finish(page, "timed", b"punctual")
    at = json.loads(admin(page.tailrace, "/requests?id=timed")[1])["requests"][0]["started_at"]

    def minute(later_s):
        return f"{datetime.fromtimestamp(at + later_s, ZoneInfo('Asia/Kolkata')):%Y-%m-%dT%H:%M}"

    page.browser.devtools("Emulation.setTimezoneOverride", timezoneId="Asia/Kolkata")
    try:
        page.browser.call("/refresh")
        page.wait_text("#state", "worker ready")
        page.find(["timed"], client="punctual", since=minute(0), until=minute(0))
        assert f"{minute(0)[-5:]}:59, 1 found" in page.browser.text("#matches-range")
        page.find([], client="punctual", until=minute(-60))
        page.find([], client="punctual", since=minute(120))
    finally:
        page.browser.devtools("Emulation.setTimezoneOverride", timezoneId="UTC")


@pytest.mark.parametrize(
    ("since", "until", "taken"),
    [
        ("2020-03-04", "2020-03-05", "from Mar 4, 2020 00:00:00 to Mar 5, 2020 23:59:59"),
        ("2020-03-04T14:02", "T14:05", "from Mar 4, 2020 14:02:00 to Mar 4, 2020 14:05:59"),
        ("T14:02", "2020-03-04", "from Mar 4, 2020 14:02:00 to Mar 4, 2020 23:59:59"),
        ("T00:00", "T23:59", "from 00:00:00 to 23:59:59"),
    ],
)
def test_a_day_needs_no_time_and_a_time_needs_no_day(page, since, until, taken):
    page.ask_history("#find", since=since, until=until, client="nobody")
    page.wait_text("#matches-range", f"{taken}, 0 found")


def test_a_time_in_another_year_names_it(page):
    page.ask_history("#find", until="2020-03-04T05:06")
    page.wait_text("#matches-range", "from the history's start to Mar 4, 2020 05:06:59, 0 found")


def test_a_search_says_if_requests_of_its_range_have_left_the_history(page):
    def summary(since):
        script = (
            "showMatches({since: arguments[0], whole_since: 2e9}); return byId('matches-range').textContent"
        )
        return page.browser.run(script, since)

    for since in (None, 2e9 - 1):
        assert re.search(r"0 found, but some from before May 1\d, 2033 \S+ have left", summary(since))
    assert summary(2e9).endswith("0 found")


def test_a_new_search_is_shown_from_its_first_row(page):
    names = [f"many-{count}" for count in range(20)]
    for name in names:
        finish(page, name, b"many")
    page.find(names[::-1], client="many")
    box = "byId('matches').closest('.scroll')"
    assert page.browser.run(f"{box}.scrollTop = 200; return {box}.scrollTop") == 200
    page.ask_history("#find")
    page.wait(lambda: page.browser.run(f"return {box}.scrollTop"), 0)


def test_a_search_that_is_refused_says_why(page):
    page.ask_history("#find", since="2027-01-02T00:00", until="2027-01-01T00:00")
    page.wait_words("#matches", "before its start at 2027-01-0")
    assert page.place("#matches span")[0] == page.place("#matches")[0]
    assert ["400" in logged for logged in page.browser.console()] == [True]


def test_an_open_request_is_cancelled_from_the_list_that_a_search_gives(page):
    start(page, "runaway", "bystander", user="carol", **ENDLESS)
    page.find(["bystander", "runaway"], user="carol")
    assert page.column("matches", 6) == ["open", "open"]
    question = page.confirm("#matches [data-action=cancel][data-id=runaway]")
    assert question == "Cancel the request runaway from team?"
    page.wait(
        lambda: {row[ID]: row[6:] for row in page.rows("matches")},
        {"bystander": ["open", "Cancel"], "runaway": ["cancelled/operator", ""]},
    )


def test_usage_is_added_up_by_caller(page):
    for count in (700, 500):
        finish(page, f"billed-{count}", b"<b>billed", max_tokens=count, stream=False)

    def billed():
        page.ask_history("#add-up")
        return [row[1:] for row in page.rows("usage") if row[0] == "<b>billed"]

    page.wait(billed, [["2", "2", "1,200", "0"]])
    assert re.fullmatch(r"from the history's start to [\d:]{8}", page.browser.text("#usage-range"))
    page.ask_history("#add-up", user="ann")
    page.wait_words("#usage-range", ", for all callers, users and outcomes")
    with page.browser.screen(360, 740, touch=True):
        assert page.browser.run(SIDEWAYS) == []


def test_a_workers_500_and_a_relays_crash_are_shown_as_broken(browser, socket_dir):
    with managed(socket_dir) as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#state", "worker ready")
        answer = "HTTP/1.1 500 Oops\r\nContent-Length: 2\r\nConnection: close\r\n\r\n"
        raw = {"start": answer, "block": "", "times": 0, "end": "{}"}
        send(tailrace.address, "POST", "/v1/stub/raw", raw).close()
        page.wait_words("#rate figcaption", ", 1 broken")
        assert page.bars("rate", "warn") == 0
        assert page.texts(".failures strong.bad") == ["http_error/worker_5xx"]

        start(page, "lost")
        eventually(lambda: status(tailrace)["requests"][0]["age_s"] > 3)
        tailrace.settled_relay().kill()
        page.wait_words("#alerts", "tailrace's relay crashed. It was replaced")
        assert "That cut at least 1 request," in browser.text("#alerts .bad")
        page.wait_words("#rate figcaption", ", 2 broken")
        assert len(page.texts("figure .crash")) == 4
        page.find(["lost"], outcome="relay_lost")
        assert page.texts("#matches .bad") == ["truncated/relay_lost"]


def test_the_charts_weigh_the_mean_and_label_their_scales(page):
    def point(at, **counts):
        zeros = ("started", "events", "first_tokens", "first_token_s", "longest_first_token_s", "live")
        return {"at": at, "outcomes": {}} | dict.fromkeys(zeros, 0) | counts

    now = 1_800_000_062
    many = {"first_tokens": 99, "first_token_s": 27.0, "longest_first_token_s": 0.5, "started": 5001}
    points = [
        point(now - 892, **many, outcomes={"completed": 5000, "truncated": 1}),
        point(now - 7, events=1500, live=40),
        point(now - 2, events=600, first_tokens=1, first_token_s=2.0, longest_first_token_s=2.0),
    ]
    series = {"now": now, "step_s": 5, "span_s": 900, "points": points}
    shown = page.browser.run(
        """showCharts({series: arguments[0], live: 40, history: {relay_crashes: []}});
        const texts = selector => [...document.querySelectorAll(selector)].map(one => one.textContent);
        const broken = document.querySelector("#rate path.bad").getBBox();
        return [texts("figure strong"), texts("#events .scale span"), texts("#ttft .scale span"),
            texts("#events text").map(time => Number(time.slice(3)) % 15), broken.x, broken.height]""",
        series,
    )
    headlines, scales = ["300", "40", "5,001", "290 ms"], [["400", "200", "0"], ["2 s", "1 s", "0"]]
    assert shown == [headlines, *scales, [5, 10, 0], 5, 2]


def test_markup_from_clients_stays_text(page):
    page.ask(MARKUP, MARKUP.encode(), model=MARKUP, **ENDLESS)
    page.wait(lambda: [row[:3] for row in page.rows("requests")], [[MARKUP] * 3])
    assert page.column("callers", 0) == [MARKUP]
    assert page.confirm(CANCEL) == f"Cancel the request {MARKUP} from {MARKUP}?"
    # It is grouped if the tests before it have cancelled enough.
    page.wait(lambda: MARKUP * 3 in page.column("failures", 1) + page.column("groups", 1))
    page.search(MARKUP)
    assert page.texts(".request dd").count(MARKUP) == 3
    assert page.texts("img, b") == []


async def test_markup_in_a_quarantine_notice_stays_text(browser, worker, socket_dir):
    markup = MARKUP.removesuffix("`x`")  # a notice shows that as code

    def look(process):
        with opened(browser, process) as page:
            page.wait_words("#alerts", f"Request {markup} of {markup} killed the worker")
            assert page.texts("img, b") == []

    engine = DeadlyEngine(worker, socket_dir)
    async with engine.served(socket_dir, RECOVER="true", CLIENT_HEADER="X-Team") as tailrace:
        await tailrace.fetch(asking(markup, "kill at 0", headers=[("X-Team", markup)], stream=False))
        await asyncio.to_thread(look, tailrace.process)


SIDEWAYS = """return [...document.querySelectorAll("html, header, .scroll, tr, section, dialog")]
    .filter(one => one.scrollWidth > one.clientWidth).map(one => one.outerHTML.slice(0, 200))"""
SMALL_TARGETS = """return [...document.querySelectorAll("button, input")].filter(one => {
    const {width, height} = one.getBoundingClientRect();
    return one.checkVisibility() && Math.min(width, height) < 44;
}).map(one => one.outerHTML)"""
UNCOVERED = """const one = document.querySelector(arguments[0]), box = one.getBoundingClientRect();
    return box.right <= 360 && one.contains(document.elementFromPoint(box.right - 1, box.top + 8))"""


def test_a_phone_shows_everything_with_large_targets_even_for_long_or_broken_names(page, folder):
    set_card(folder, ecc=[0, 2])
    page.ask("bytes", b"caf\xe9", model="\ud800", **ENDLESS)
    page.wait_column("requests", ID, ["bytes"])
    page.ask("i" * 120, b"c" * 4000, model="m" * 100_000, **ENDLESS)
    page.wait_column("requests", ID, ["bytes", "i" * 120])
    assert "m" * 1000 not in admin(page.tailrace, "/status")[1]
    page.ask("x", path=b"/nowhere"), page.ask("y", n=2), page.failure("y")
    admin(page.tailrace, "/drain", "POST")
    page.wait_words("#alerts", "GPU 0: 2 ECC.")
    page.search("y")
    assert page.browser.run(SIDEWAYS) == []
    with page.browser.screen(360, 740, touch=True):
        page.browser.run("scrollTo(0, 0)")
        assert page.browser.run("return innerWidth") == 360
        assert page.browser.run(UNCOVERED, "#alerts .bad strong")
        for selector in ("#gpus .bad", "#callers button", "#requests td:nth-child(2)"):
            page.reach(selector)
            assert page.browser.run(UNCOVERED, selector), selector
        assert page.browser.run(f"showPills('worker stopping', 'warn', 'draining'); {SIDEWAYS}") == []
        page.browser.tap(*page.reach("#requests tr:nth-child(2) [data-action=cancel]"))
        page.wait_words("#question", "Cancel the request iii")
        assert page.browser.run(SIDEWAYS) == page.browser.run(SMALL_TARGETS) == []


def test_every_colour_of_text_stands_out_in_light_and_in_dark(page):
    def luminance(name):
        script = "return getComputedStyle(document.body).getPropertyValue(arguments[0])"
        digits = page.browser.run(script, f"--{name}")[1:]
        channels = bytes.fromhex(digits if len(digits) == 6 else "".join(2 * digit for digit in digits))
        linear = [((channel / 255 + 0.055) / 1.055) ** 2.4 for channel in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    for scheme in ("dark", "light"):
        page.browser.prefer(scheme)
        grounds = [luminance("page"), luminance("card")]
        for name in ("ink", "soft", "good", "warn", "bad", "calm"):
            text = luminance(name)
            contrast = text / max(grounds) if scheme == "dark" else min(grounds) / text
            assert contrast >= 4.5, (scheme, name)  # WCAG 2, level AA


def test_long_streams_are_charted_and_those_that_a_crash_cuts_outlast_the_refusals(browser, socket_dir):
    error = "torch.OutOfMemoryError: CUDA out of memory."
    script = f"""cd {socket_dir}; if ! mkdir first; then until [ -e full ]; do sleep 0.05; done
        rm full; echo "{error}"; exit 1; fi; {SERVE}"""
    with managed(socket_dir, script, CLIENT_HEADER="X-Team") as tailrace:
        tailrace.wait_ready()
        with opened(browser, tailrace) as page:
            streams = [f"long-{count}" for count in range(40)]
            for request_id in streams:
                page.ask(request_id, **ENDLESS)

            def counted(name):
                return sum(point[name] for point in status(tailrace)["series"]["points"])

            eventually(lambda: counted("first_tokens") == 40 and counted("events") > 400)
            browser.call("/refresh")
            page.wait_text("#live", "40", refresh=False)
            assert number(page.headline("events")) > 0
            assert (page.headline("open"), page.headline("rate")) == ("40", "40")
            assert re.fullmatch(r"[1-9][\d.]* m?s", page.headline("ttft"))
            assert all(page.bars(chart, "calm") for chart in ("events", "open", "ttft"))

            psutil.Process(status(tailrace)["worker"]["pid"]).kill()
            page.wait_text("#evidence", "Starting the worker.")
            loss = browser.text("#last-failure.bad")
            assert re.fullmatch(r"Last failure, at .+: The worker was ended by signal 9\.", loss)
            assert "raise the unit's or the container's memory limit" in browser.text("#last-cause.bad")
            (socket_dir / "full").touch()
            failed = tailrace.wait_log(event="start_failed")
            for _ in range(200):
                with send(tailrace.address, "POST", "/v1/completions", {"prompt": "x"}) as answer:
                    assert answer.status == 503
            page.wait_words("#groups", "200 times")
            [[when, _, refusal]] = page.rows("groups")
            assert re.fullmatch(r"[\d:]{8}200 timessince [\d:]{8}", when)
            assert told("rejected/not_ready") in refusal
            assert sorted(page.texts("#failures button")) == sorted(streams)
            for cut in page.column("failures", 2):
                assert f"WorkerThe worker was ended by signal 9.{told('truncated/upstream_closed')}" in cut
            assert all(page.bars("rate", tone) for tone in ("bad", "warn"))

            admin(tailrace, "/drain", "POST")
            page.wait_text("#drain-state", "drained")
            page.wait_text("#state", "worker starting")
            assert failed["cause"] == "The GPU is out of memory."
            assert f"{failed['cause']} {failed['fix']}".replace("`", "") in browser.text("#evidence")
            assert browser.text("#last-failure") == ""
            page.click("#failures [data-id=long-7]")
            page.wait_words("#accounts .worker", "stopping The worker was ended by signal 9.")
            assert page.texts(".request dd")[0] == "long-7"
            assert 0 <= page.place("#found")[1] < browser.run("return innerHeight") - 100
        assert browser.console() == []


def test_a_restart_command_that_failed_is_not_shown_as_a_restart(browser, socket_dir):
    with contextlib.ExitStack() as stack:
        stub = stack.enter_context(subprocess.Popen([*COMMAND, "--uds", socket_dir / "w.sock"]))
        stack.callback(stub.kill)
        attached = TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w.sock", WORKER_RESTART_COMMAND="false")
        stack.enter_context(attached).wait_ready()
        page = stack.enter_context(opened(browser, attached))
        page.wait_text("#state", "worker ready")
        page.confirm("#restart")
        page.wait_words("#alerts", "The last restart failed.")
        assert "exited with status 1" in browser.text("#alerts")
        page.wait_text("#state", "worker ready")
        assert browser.text("#restarts") == "no restarts"
        assert browser.text("#gpus") == "No GPU is watched."


def test_a_request_that_a_drain_cuts_and_a_new_command_that_fails_are_named_as_such(browser, socket_dir):
    good = f"{STUB} --uds {{socket}}"
    with TailraceProcess(env={"TMPDIR": str(socket_dir)}, WORKER_COMMAND=good, DRAIN_TIMEOUT=0) as tailrace:
        tailrace.wait_ready()
        with opened(browser, tailrace) as page:
            page.wait_text("#state", "worker ready")
            start(page, "too-long")
            page.confirm("#drain")
            assert page.failure("too-long").startswith(f"cancelled/shutdown {DRAIN_CUT.message}")
            reload(tailrace, f"WORKER_COMMAND={good} --no-such-flag")
            page.confirm("#restart")
            page.wait_words("#alerts", "The changed worker command failed, so the last good one is used.")


def assert_stale(page, state="no answer"):
    page.wait_text("#state", state, refresh=False)
    [since] = re.findall(r"since \d\d:\d\d:\d\d", page.browser.text("#trouble"))
    assert page.texts("section .badge") == [f"Stale {since}"] * len(page.texts("section"))
    assert page.texts("#data :is(button, input):enabled, dialog[open]") == []
    assert float(page.browser.run("return getComputedStyle(byId('history').closest('div')).opacity")) < 1


def test_a_frozen_or_stopped_tailrace_makes_every_panel_stale_until_it_answers(browser, socket_dir):
    with managed(socket_dir) as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#state", "worker ready")
        [client] = start(page, "frozen-in")
        page.click(CANCEL)
        # The keeper too, which would replace a frozen relay.
        with contextlib.ExitStack() as frozen:
            for process in (psutil.Process(tailrace.pid), tailrace.relay):
                process.suspend()
                frozen.callback(process.resume)
            assert_stale(page)
            ids = "const {color, opacity} = getComputedStyle(byId('requests').querySelector('.id'));"
            ink = browser.run("return getComputedStyle(document.body).color")
            assert browser.run(f"{ids} return [color, opacity]") == [ink, "1"]
            # Before the thaw, or the first answer would be drawn with its rows held.
            page.look_away()
        page.wait_text("#state", "worker ready", refresh=False)
        assert browser.text("#trouble") == "".join(page.texts(".badge")) == ""
        assert page.texts("#drain:enabled") == ["Drain"]
        client.close()
        tailrace.send_signal(signal.SIGTERM)
        tailrace.wait()
        assert_stale(page, "stopped")


def test_a_stop_between_two_polls_does_not_look_like_a_crash(browser, socket_dir):
    with managed(socket_dir) as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#state", "worker ready")
        browser.run("window.realRefresh = refresh; refresh = async () => {}")
        tailrace.send_signal(signal.SIGTERM)
        tailrace.wait()
        browser.run("refresh = realRefresh")
        assert_stale(page, "stopped")
        assert browser.text("#trouble.soft").startswith("tailrace was told to stop, and has not answered")


def test_a_worker_whose_streams_are_all_silent_is_not_green_and_is_not_restarted(browser, socket_dir):
    with managed(socket_dir, WORKER_STALL_TIMEOUT=80) as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#state", "worker ready")
        clients = start(page, "one", "two")
        send(tailrace.address, "POST", "/v1/stub/hang", {}).close()
        eventually(lambda: status(tailrace)["streams_silent_s"])
        with send(tailrace.address, "GET", "/v1/models") as answer:
            assert json.load(answer)["data"]
        tailrace.wait_log(path="/v1/models", outcome="completed")
        assert json.loads(admin(tailrace, "/status?client=has-no-stream")[1])["streams_silent_s"]
        page.wait_text("#state", "worker silent")
        assert browser.text("#alerts .warn").startswith("Every stream is silent. None has had output for 1")
        assert page.texts("#state.warn") == ["worker silent"]
        send(tailrace.address, "POST", "/v1/stub/wake", {}).close()
        page.wait_text("#state", "worker ready")
        assert (browser.text("#alerts"), browser.text("#restarts")) == ("", "no restarts")
        for client in clients:
            client.close()


def test_the_page_keeps_its_token_and_loses_all_data_when_that_is_refused(browser, socket_dir):
    with managed(socket_dir, ADMIN_TOKEN="clé") as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#trouble", "This page needs TAILRACE_ADMIN_TOKEN.")
        browser.type("#token", "“wrong”\n")
        page.wait_text("#trouble", "That token was refused.")
        everything = "return [document.body.innerHTML.replaceAll(' style=\"\"', ''), byId('token').value]"
        empty = browser.run(everything)
        browser.type("#token", " clé \n")
        page.wait_text("#state", "worker ready")
        browser.call("/refresh")
        page.wait_text("#state", "worker ready")
        assert browser.text("#login") == browser.text("#trouble") == ""
        [client] = start(page, "private")
        assert "private" in page.search("private")
        page.click(CANCEL)
        reload(tailrace, "ADMIN_TOKEN=other")
        page.wait_text("#trouble", "That token was refused.", refresh=False)
        assert browser.run(everything) == empty
        assert browser.run("return [document.title, view.status]") == ["tailrace: locked", None]
        browser.type("#token", "other\n")
        page.wait_text("#state", "worker ready")
        assert page.texts("#accounts *") == []
        client.close()
        assert [message for message in browser.console() if "Failed to load resource" not in message] == []


def test_the_page_tells_a_user_who_may_not_use_it_what_to_do(browser, socket_dir):
    with (
        managed(socket_dir, alter_relay=alterations.everyone_is_a_stranger) as tailrace,
        opened(browser, tailrace) as page,
    ):
        page.wait_words("#trouble", f"The user {alterations.STRANGER} may not use this route.")
        assert "Through ssh -L" in browser.text("#trouble")
        assert browser.text("#data") == browser.text("#login") == ""


def test_a_held_rows_cells_stay_where_they_are_when_its_words_change(page):
    with page.browser.screen(360, 740, touch=True):
        start(page, "wordy")
        moves = page.browser.run(
            """
            const line = byId("requests").rows[0];
            const tops = () => [...line.cells].map(cell => cell.getBoundingClientRect().top);
            const say = words => { line.cells[arguments[0]].textContent = words; return tops(); };
            const before = say("queue: all slots are taken");
            line.style.height = `${line.getBoundingClientRect().height}px`;
            return say("worker").map((top, index) => top - before[index]);
            """,
            WAITING,
        )
        assert set(moves) == {0}
