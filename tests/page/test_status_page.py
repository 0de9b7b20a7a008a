"""The status page in a real browser, in front of a real tailrace and its stub worker."""

import contextlib
import json
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from proxy.observe.observer import RULES
from tests.page.browser import chromium
from tests.support.process import ROOT
from tests.worker.managed_rig import admin, eventually, managed

pytestmark = pytest.mark.xdist_group("page")

GIB = 2**30
CARD = {"uuid": "GPU-aaaaaaaa", "name": "Stand-in", "used": 60 * GIB, "total": 80 * GIB, "pids": []}
CARD |= {"percent": 93, "celsius": 61, "milliwatts": 412_000, "ecc": [0, 0]}
ENDLESS = {"max_tokens": 100_000, "pace": 0.05}
MARKUP = "<img/src=x/onerror=alert(1)><b>&amp;\"'"
ROWS = "return [...document.getElementById(arguments[0]).rows].map(r => [...r.cells].map(c => c.textContent))"


class Page:
    def __init__(self, browser, tailrace, stack):
        self.browser, self.tailrace, self._stack = browser, tailrace, stack

    def ask(self, request_id, caller=b"team", *, unsent=0, **fields):
        """A streaming request whose answer nobody reads."""
        body = json.dumps({"model": "stub", "prompt": "x", "stream": True} | fields).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        head += b"X-Request-Id: %b\r\nX-Team: %b\r\n" % (request_id.encode(), caller)
        client = self._stack.enter_context(socket.create_connection(self.tailrace.address.split(":")))
        client.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(body) + unsent, body))

    def wait(self, look, expected):
        """Refreshes by hand, which spares a second for each step."""
        seen = []

        def shown():
            self.browser.run("return refresh()")
            seen[:] = [look()]
            return seen == [expected]

        with contextlib.suppress(AssertionError):
            eventually(shown)
        assert seen == [expected]

    def wait_text(self, selector, expected):
        self.wait(lambda: self.browser.text(selector), expected)

    def rows(self, table):
        return [row for row in self.browser.run(ROWS, table) if len(row) > 1]

    def wait_column(self, table, column, expected):
        self.wait(lambda: [row[column] for row in self.rows(table)], expected)

    def failure(self, request_id):
        self.wait(lambda: request_id in [row[1] for row in self.rows("failures")], True)
        return next(row for row in self.rows("failures") if row[1] == request_id)

    def confirm(self, selector):
        self.browser.click(selector)
        return self.browser.answer(yes=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def served():
    with tempfile.TemporaryDirectory(prefix="tailrace-") as name:
        cards = Path(name, "cards.json")
        cards.write_text(json.dumps([CARD, {"uuid": "GPU-bbbbbbbb", "name": "Mute", "pids": []}]))
        env = {"PYTHONPATH": str(ROOT / "tests/worker/stand_in_nvml"), "STAND_IN_NVML": str(cards)}
        with managed(Path(name), env=env, CLIENT_HEADER="X-Team", MAX_INFLIGHT=3, GPUS="0,1") as tailrace:
            tailrace.wait_ready()
            yield tailrace


@contextlib.contextmanager
def opened(browser, tailrace):
    # Another tailrace's page would go on polling. Leaving a site costs a new renderer, so only then.
    if browser.call("/url", "GET") != f"{tailrace.admin_url}/":
        browser.open("about:blank")
    browser.console(), browser.requested()
    browser.open(tailrace.admin_url)
    with contextlib.ExitStack() as stack:
        yield Page(browser, tailrace, stack)
    requested = {url for url in browser.requested() if not url.startswith("data:")}
    assert f"{tailrace.admin_url}/status" in requested
    assert [url for url in requested if not url.startswith(f"{tailrace.admin_url}/")] == []


@pytest.fixture
def page(browser, served):
    """Each test also shows that the page asks only the admin port, and leaves the console empty."""
    eventually(lambda: json.loads(admin(served, "/status")[1])["live"] == 0)
    with opened(browser, served) as page:
        page.wait_text("#state", "ready")
        yield page
    assert browser.console() == []


def test_the_gpus_are_shown_and_what_a_card_does_not_report_is_blank(page):
    full = ["0: Stand-in", "60.0 of 80.0 GiB", "93%", "61 °C", "412 W", ""]
    page.wait(lambda: page.rows("gpus"), [full, ["1: Mute", "", "", "", "", ""]])


def test_live_requests_say_what_they_wait_for_and_can_be_listed_by_caller(page):
    phases = {"worker": ENDLESS, "first token": {"pace": 30}, "client": {"max_tokens": 10**7}}
    phases |= {"queue": {}, "upload": {"unsent": 1}}
    for count, fields in enumerate(phases.values(), 1):
        page.ask(f"r{count}", b"odd" if count % 2 else b"even", **fields)
        page.wait_column("requests", 5, [*phases][:count])
    assert page.rows("requests")[0][:4] == ["r1", "odd", "stub", "/v1/completions"]
    page.browser.click("#caller option[value=even]")
    page.wait_column("requests", 0, ["r2", "r4"])
    assert page.browser.text("#live") == "2 of 5"


@pytest.mark.parametrize("request_id", ["a/b?c#d%2F&+", ".."])
def test_cancel_ends_that_request_alone(page, request_id):
    page.ask(request_id, **ENDLESS)
    page.wait_column("requests", 0, [request_id])
    page.ask("neighbour", **ENDLESS)
    page.wait_column("requests", 0, [request_id, "neighbour"])
    assert request_id in page.confirm("#requests button")
    page.wait_column("requests", 0, ["neighbour"])
    assert page.failure(request_id)[3:] == ["cancelled\noperator", "An operator cancelled this request."]


def test_an_action_that_is_refused_says_why(page):
    page.ask("gone", **ENDLESS)
    page.wait_column("requests", 0, ["gone"])
    page.browser.click("#requests button")
    assert admin(page.tailrace, "/cancel?id=gone", "POST")[0] == 200
    page.tailrace.wait_log(request_id="gone")
    page.browser.answer(yes=True)
    page.wait_text("#notice", "No live request has this id. GET /status lists them.")
    [message] = page.browser.console()
    assert "404" in message


def test_focus_and_selected_text_outlive_a_refresh(page):
    page.ask("kept", **ENDLESS)
    page.wait_column("requests", 0, ["kept"])
    page.browser.run("""document.querySelector("#requests button").focus();
        getSelection().selectAllChildren(document.querySelector("#requests td"))""")
    page.ask("later", **ENDLESS)
    page.wait_column("requests", 0, ["kept", "later"])
    held = page.browser.run("return [document.activeElement.tagName, String(getSelection())]")
    assert held == ["BUTTON", "kept"]


def test_drain_asks_first_and_resume_undoes_it(page):
    page.browser.click("#drain")
    page.browser.answer(yes=False)
    assert admin(page.tailrace, "/readyz")[0] == 200
    page.confirm("#drain")
    page.wait_text("#state", "draining")
    assert admin(page.tailrace, "/readyz")[0] == 503
    page.browser.click("#resume")
    page.wait_text("#state", "ready")
    assert admin(page.tailrace, "/readyz")[0] == 200


def test_restart_replaces_the_worker_and_the_history_tells_of_it(page):
    def worker():
        return json.loads(admin(page.tailrace, "/status")[1])["worker"]

    before = worker()["pid"]
    page.confirm("#restart")
    page.tailrace.wait_ready(count=2)
    page.wait_text("#state", "ready")
    after = worker()
    assert after["pid"] != before
    assert page.browser.text("#restarts") == "restarts: 1 operator"
    assert [row[1:] for row in page.rows("history")] == [
        [c["state"], c["evidence"]] for c in after["history"]
    ]


def test_a_finding_comes_with_its_meaning_cause_and_fix(page):
    page.ask("one-of-two", n=2)
    findings = page.tailrace.wait_log(request_id="one-of-two")["findings"]
    told = page.failure("one-of-two")[4]
    assert findings
    for name in findings:
        rule = RULES[name]
        assert f"{name} {rule.meaning} {rule.cause} {rule.fix}".replace("`", "") in told


def test_the_charts_fill_by_themselves(page):
    page.ask("charted")
    bars = "return ['#rate rect', '#ttft rect', '#outcomes .good'].map(s => document.querySelector(s))"
    eventually(lambda: all(page.browser.run(bars)))
    assert page.browser.text("#ttft-now").startswith("mean ")


def test_markup_from_clients_stays_text(page):
    page.ask(MARKUP, MARKUP.encode(), model=MARKUP, **ENDLESS)
    page.wait(lambda: [row[:3] for row in page.rows("requests")], [[MARKUP] * 3])
    assert page.browser.text("#caller option:last-child") == f"{MARKUP} (1)"
    assert page.browser.run("return document.querySelectorAll('img, b').length") == 0
    page.confirm("#requests button")
    assert page.failure(MARKUP)[2] == MARKUP
    assert page.browser.run("return document.querySelectorAll('img, b').length") == 0


def test_names_that_are_long_or_not_unicode_do_not_break_the_page(page):
    page.ask("bytes", b"caf\xe9", model="\ud800", **ENDLESS)
    page.wait_column("requests", 0, ["bytes"])
    page.ask("long", b"c" * 4000, model="m" * 100_000, **ENDLESS)
    page.wait_column("requests", 0, ["bytes", "long"])
    assert len(admin(page.tailrace, "/status")[1]) < 50_000
    assert page.browser.run("return document.documentElement.scrollWidth <= innerWidth")


def test_the_page_asks_for_the_token_keeps_it_and_notices_when_tailrace_is_gone(browser, socket_dir):
    with managed(socket_dir, ADMIN_TOKEN="clé") as tailrace, opened(browser, tailrace) as page:
        page.wait_text("#notice", "This page needs TAILRACE_ADMIN_TOKEN.")
        assert browser.text("main") == browser.text("#drain") == ""
        assert admin(tailrace, "/cancel?id=any", "POST")[0] == 401
        browser.type("#token", "“wrong”\n")
        page.wait_text("#notice", "That token was refused.")
        browser.type("#token", " clé \n")
        page.wait_text("#state", "ready")
        browser.call("/refresh")
        page.wait_text("#state", "ready")
        assert browser.text("#login") == browser.text("#notice") == ""
        assert [message for message in browser.console() if "401" not in message] == []
        tailrace.send_signal(signal.SIGTERM)
        page.wait_text("#state", "no answer")
