"""A tailrace process under a memory cap, and good streams that run beside a load."""

import contextlib
import http.client
import itertools
import json
import os
import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.process import TailraceProcess
from tests.support.stub_worker import COMMAND
from tests.support.waiting import PROCESS_S, eventually

MIB = 2**20
STREAM = wire.post(
    "/v1/completions", b'{"prompt": "Hi", "stream": true, "max_tokens": 1000000, "pace": 0.01}'
)
SMALL = wire.post("/v1/stub/upload", b" " * 2000)

heavy = pytest.mark.skipif(os.environ.get("REQUIRE_TOOLS") != "1", reason="heavy: set REQUIRE_TOOLS=1")


def read_head(client):
    response = http.client.HTTPResponse(client)
    try:
        response.begin()
    except BaseException:
        response.close()
        raise
    return response


def read_answer(client):
    """The status and the JSON body."""
    with read_head(client) as response:
        return response.status, json.load(response)


def read_refusal(client):
    status, document = read_answer(client)
    return status, document.get("error", {}).get("code")


def upload_head(length):
    return wire.request_head("POST", "/v1/stub/upload", [wire.JSON, ("Content-Length", length)])


def _follow(response):
    """Checks that a good stream is whole, and returns its longest gap."""
    with response:
        events = [(time.monotonic(), line.removeprefix(b"data: ")) for line in response if line.strip()]
    assert events[-1][1] == b"[DONE]\n"
    choices = [json.loads(data)["choices"][0] for _, data in events[:-1]]
    assert [choice["text"] for choice in choices] == [f" t{number}" for number in range(len(choices))]
    assert choices[-1]["finish_reason"] == "stop"
    return max(later[0] - earlier[0] for earlier, later in itertools.pairwise(events))


class Rig:
    def __init__(self, tailrace, patience_s):
        tailrace.wait_ready()
        self._patience_s = patience_s
        self.tailrace = tailrace
        self.process = tailrace.relay
        self._address, self._admin_address = tailrace.address, tailrace.admin_address
        self._clients = contextlib.ExitStack()

    def connect(self, data=b"", admin=False):
        """A connection that lasts until the load ends."""
        _, where = wire.socket_address(self._admin_address if admin else self._address)
        client = self._clients.enter_context(socket.create_connection(where, self._patience_s))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.sendall(data)
        return client

    def ask(self, request, admin=False):
        with self.connect(request, admin) as client:
            return read_answer(client)

    def check_serves(self):
        assert self.ask(SMALL) == (200, {"bytes": 2000})
        assert self.ask(wire.get("/readyz"), admin=True)[0] == 200

    def metric(self, name):
        with self.connect(wire.get("/metrics"), admin=True) as client, read_head(client) as response:
            return float(re.search(rf"^tailrace_{name} (.+)", response.read().decode(), re.MULTILINE)[1])

    def memory_mib(self, field):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) // 1024

    def limit_descriptors(self, count):
        self.process.rlimit(resource.RLIMIT_NOFILE, (count, self.process.rlimit(resource.RLIMIT_NOFILE)[1]))

    @contextlib.contextmanager
    def under_load(self, growth_mib=48):
        """Good streams must arrive whole, memory may grow only so much, and the worker must be left alone."""
        # Address space that is mapped and never touched counts toward the cap too.
        cap = (self.memory_mib("VmData") + growth_mib * 5 // 4 + 64) * MIB
        self.process.rlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # resets the peak
        before_mib, descriptors = self.memory_mib("VmRSS"), self.process.num_fds()
        started_at = time.monotonic()
        with ThreadPoolExecutor() as pool, self._clients:
            responses = [read_head(self.connect(STREAM)) for _ in range(2)]
            streams = [pool.submit(_follow, response) for response in responses]
            good_clients = self._clients.pop_all()
            with good_clients:
                try:
                    with self._clients:
                        yield
                finally:
                    eventually(lambda: self.ask(wire.post("/v1/stub/finish"))[0] == 200, "room for a request")
                    gap_s = max(stream.result() for stream in streams)
            self.check_serves()
        grown_mib = self.memory_mib("VmHWM") - before_mib
        print(
            f"{time.monotonic() - started_at:.1f} s, peak +{grown_mib} MiB, longest gap {gap_s * 1000:.0f} ms"
        )
        assert grown_mib <= growth_mib
        eventually(lambda: self.process.num_fds() <= descriptors, "descriptors to be closed")
        eventually(lambda: self.metric("body_bytes") == 0, "every body to be released")
        log = self.tailrace.log
        assert not log.find(level="error", event="internal_error") + log.find(event="not_json")
        assert not [line for line in log.lines if "exception" in line]
        states = [line["state"] for line in log.find(event="worker_state")]
        assert states[states.index("ready") :] == ["ready"]


@contextlib.contextmanager
def running(patience_s=PROCESS_S, **settings):
    with TailraceProcess(
        "serve", "--", *COMMAND, "--uds", "{socket}", DRAIN_TIMEOUT=1, **settings
    ) as tailrace:
        yield Rig(tailrace, patience_s)
