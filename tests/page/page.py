"""The status page as a test uses it, and clients for it to show."""

import contextlib
import json
import socket

from tests.support.waiting import eventually

ROWS = "return [...document.getElementById(arguments[0]).rows].map(r => [...r.cells].map(c => c.textContent))"
PLACE = "const box = document.querySelector(arguments[0]).getBoundingClientRect(); return [box.x, box.y]"
ID, CALLER, MODEL, PATH, AGE, EVENTS, SILENT, WAITING = range(8)


class Page:
    def __init__(self, browser, tailrace, stack):
        self.browser, self.tailrace, self._stack = browser, tailrace, stack

    def ask(self, request_id, caller=b"team", *, unsent=0, path=b"/v1/completions", **fields):
        """A streaming request whose answer nobody reads. Returns its socket."""
        body = json.dumps({"model": "stub", "prompt": "x", "stream": True} | fields).encode()
        head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n" % path
        head += b"X-Request-Id: %b\r\nX-Team: %b\r\n" % (request_id.encode(), caller)
        client = self._stack.enter_context(socket.create_connection(self.tailrace.address.split(":")))
        client.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(body) + unsent, body))
        return client

    def wait(self, look, expected=True, *, refresh=True):
        """Refreshes by hand, which spares a second for each step."""
        seen = []

        def shown():
            if refresh:
                self.browser.run("return refresh()")
            seen[:] = [look()]
            return seen == [expected]

        with contextlib.suppress(AssertionError):
            eventually(shown)
        assert seen == [expected], f"{seen} is not [{expected!r}]:\n{self.browser.text('body')[:3000]}"

    def wait_text(self, selector, expected, **options):
        self.wait(lambda: self.browser.text(selector), expected, **options)

    def wait_words(self, selector, words, **options):
        self.wait(lambda: words in self.browser.text(selector), **options)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
        return self.browser.run(script, selector)

    def rows(self, table):
        return [row for row in self.browser.run(ROWS, table) if len(row) > 1]

    def column(self, table, column):
        return [row[column] for row in self.rows(table)]

    def wait_column(self, table, column, expected):
        self.wait(lambda: self.column(table, column), expected)

    def failure(self, request_id):
        """What its row says happened."""
        self.wait(lambda: request_id in self.texts("#failures button"))
        return self.browser.run(
            """const link = [...document.querySelectorAll("#failures button")]
                .find(one => one.textContent === arguments[0]);
            return link.closest("tr").lastChild.textContent""",
            request_id,
        )

    def badge(self, table):
        return self.texts(f"section:has(#{table}) .badge")[0]

    def place(self, selector):
        return self.browser.run(PLACE, selector)

    def reach(self, selector):
        """Brings it to the middle of the screen, and returns a point on it."""
        self.browser.run("document.querySelector(arguments[0]).scrollIntoView({block: 'center'})", selector)
        return [edge + 8 for edge in self.place(selector)]

    def look_away(self):
        self.browser.point_at(1, 1)
        self.browser.run("document.activeElement.blur()")

    def click(self, selector):
        # The pointer comes first, as a person's does, and so holds the row.
        self.browser.point_at(*self.reach(selector))
        self.browser.click(selector)

    def answer(self, *, yes):
        """Closes the open dialog, and returns its question."""
        question = self.browser.text("#question")
        self.browser.click("#yes" if yes else "#no")
        self.look_away()
        return question

    def confirm(self, selector):
        self.click(selector)
        return self.answer(yes=True)

    def search(self, wanted):
        self.browser.type("#wanted", f"{wanted}\n")
        self.wait_words("#found-at", f"for {wanted},", refresh=False)
        return self.browser.text("#accounts")

    def ask_history(self, button, **fields):
        """Fields that are not named are emptied. A time is set by script, since its keys vary by locale.

        It is `2027-01-02T14:02`, or only `2027-01-02` or `T14:02`.
        """
        if not self.browser.run("return byId('past').open"):
            self.click("summary")
        self.browser.run("byId('filters').reset()")
        for name, text in fields.items():
            if name in ("since", "until"):
                for part, value in zip(("Day", "Time"), text.partition("T")[::2], strict=True):
                    self.browser.run("byId('filters')[arguments[0]].value = arguments[1]", name + part, value)
            else:
                self.browser.type(f"#filters [name={name}]", text)
        self.click(button)

    def find(self, expected, **fields):
        """Asks again until these ids are found, since the history is written in batches."""

        def found():
            self.ask_history("#find", **fields)
            self.browser.run("return view.searches['matches-panel']()")
            return self.column("matches", ID)

        self.wait(found, expected, refresh=False)

    def headline(self, chart):
        return self.texts(f"#{chart} strong")[0]

    def bars(self, chart, tone):
        script = "return document.querySelector(arguments[0]).getAttribute('d').split('M').length - 1"
        return self.browser.run(script, f"#{chart} path.{tone}:not(.faint)")


@contextlib.contextmanager
def opened(browser, tailrace):
    """Also shows that the page asks nothing but the admin port."""
    # Another tailrace's page would go on polling. Leaving a site costs a new renderer, so only then.
    if browser.call("/url", "GET") != f"{tailrace.admin_url}/":
        browser.open("about:blank")
    browser.console(), browser.requested()
    browser.open(tailrace.admin_url)
    browser.point_at(1, 1)
    with contextlib.ExitStack() as stack:
        yield Page(browser, tailrace, stack)
    requested = {url for url in browser.requested() if not url.startswith("data:")}
    assert f"{tailrace.admin_url}/status" in requested
    assert [url for url in requested if not url.startswith(f"{tailrace.admin_url}/")] == []
