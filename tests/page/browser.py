"""Headless Chromium, driven through chromedriver's WebDriver API on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from http.client import HTTPConnection
from pathlib import Path

from tests.support import needs
from tests.support.waiting import eventually

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,1000",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
TAB, ENTER = "\ue004", "\ue007"


class Browser:
    def __init__(self, port, binary):
        self._port, self._path = port, "/session"
        wanted = {
            "goog:chromeOptions": {"binary": binary, "args": FLAGS},
            "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
        }
        self._path += "/" + self.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, path, method="POST", **fields):
        with contextlib.closing(HTTPConnection("127.0.0.1", self._port, timeout=45)) as connection:
            connection.request(method, self._path + path, json.dumps(fields) if method == "POST" else None)
            answer = connection.getresponse()
            value = json.load(answer)["value"]
        assert answer.status == 200, value["message"]
        return value

    def open(self, url):
        self.call("/url", url=url)

    def run(self, script, *args):
        return self.call("/execute/sync", script=script, args=args)

    def _element(self, selector):
        [key] = self.call("/element", using="css selector", value=selector).values()
        return f"/element/{key}"

    def text(self, selector):
        """What a person sees: nothing, for a hidden element."""
        return self.call(self._element(selector) + "/text", "GET")

    def click(self, selector):
        try:
            self.call(self._element(selector) + "/click")
        except AssertionError as error:
            # The page may redraw the element between our finding it and the click.
            if "stale element" not in str(error):
                raise
            self.call(self._element(selector) + "/click")

    def type(self, selector, text):
        self.call(self._element(selector) + "/clear")
        self.call(self._element(selector) + "/value", text=text)

    def devtools(self, command, **params):
        return self.call("/goog/cdp/execute", cmd=command, params=params)

    def point_at(self, x, y):
        self.devtools("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def tap(self, x, y):
        self.devtools("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
        self.devtools("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def press(self, key):
        strokes = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self.call("/actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.devtools("Emulation.setEmulatedMedia", features=features)

    @contextlib.contextmanager
    def screen(self, width, height, *, touch=False):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        self.devtools("Emulation.setDeviceMetricsOverride", **metrics)
        self.devtools("Emulation.setTouchEmulationEnabled", enabled=touch)
        try:
            yield
        finally:
            self.devtools("Emulation.setTouchEmulationEnabled", enabled=False)
            self.devtools("Emulation.clearDeviceMetricsOverride")

    def console(self):
        """The messages since the last call."""
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def requested(self):
        """The URLs asked for since the last call."""
        events = [
            json.loads(entry["message"])["message"] for entry in self.call("/se/log", type="performance")
        ]
        return [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]


@contextlib.contextmanager
def chromium():
    binary = needs.program("chromium", "TEST_CHROMIUM")
    command = [needs.program("chromedriver", "TEST_CHROMEDRIVER"), "--port=0"]
    with tempfile.TemporaryDirectory(prefix="chromium-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "driver.log")
        env = os.environ | dict.fromkeys(["TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"], folder)
        with log.open("w") as output:
            driver = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        try:
            started = eventually(
                lambda: re.search(r"successfully on port (\d+)\.", log.read_text()),
                lambda: f"chromedriver to listen (exit status {driver.poll()}):\n{log.read_text()}",
            )
            browser = Browser(int(started[1]), binary)
            yield browser
            browser.call("", "DELETE")
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
            driver.wait()
