"""tailrace on the test's own event loop."""

import asyncio
import contextlib
import json
import os
import signal

from prometheus_client.parser import text_string_to_metric_families

from proxy.handover.link import KeeperLink
from proxy.keeper.program import Program, own_relay_command
from proxy.keeper_process import Keeper
from proxy.report.log import Log
from proxy.service import Service
from proxy.settings import Configuration
from tests.support import wire
from tests.support.client import Client, fetch
from tests.support.logs import LogReader
from tests.support.process import environ_with
from tests.support.waiting import PATIENCE_S, until

HELD = ("tailrace_requests_inflight", "tailrace_requests_queued", "tailrace_body_bytes")
OTHERS_FAULTS = ("request", "worker_state", "worker_output", "restart_command_failed", "gpu_lost")


class RelayTask:
    """Stands in for a relay's process."""

    def __init__(self, program, link, log):
        self.pid = os.getpid()
        self.service = Service(Configuration.read(program.environ), log, KeeperLink(link.dup()))
        self.task = asyncio.create_task(self.service.run(), name="relay")

    async def exited(self):
        await asyncio.wait([self.task])
        return -signal.SIGKILL if self.task.cancelled() else self.task.result() or 0

    def signal(self, number):
        self.task.cancel()


class Tailrace:
    """A keeper and its relay."""

    def __init__(self, environ, process_log, log, worker):
        def spawn(program, link):
            relay = RelayTask(program, link, process_log)
            self.service = relay.service
            return relay

        async def run():
            self.ending = await keeper.run()
            return self.ending.status

        keeper = Keeper(Program(own_relay_command(), environ, []), spawn)
        self._keeper, self.is_stopping = keeper, False
        self.task = asyncio.create_task(run(), name="tailrace")
        self.log = log
        self.worker = worker
        self.address = self.admin_address = None
        self._clients = []

    def request_stop(self):
        self.is_stopping = True
        self._keeper.request_stop()

    async def wait_log(self, count=1, **fields):
        """The `count`th log line with these fields, earlier lines included."""

        def enough():
            if self.task.done():
                self.task.result()
            return len(self.log.find(**fields)) >= count

        await until(enough, lambda: f"{count} log lines like {fields}:\n{self.log.tail()}")
        return self.log.find(**fields)[count - 1]

    async def request_line(self, count=1, **fields):
        return await self.wait_log(count, event="request", **fields)

    async def verdict(self, count=1, **fields):
        line = await self.request_line(count, **fields)
        return line["status"], line["outcome"], line["reason"]

    async def connect(self, address=None, **options):
        """A client that is closed when the test ends."""
        self._clients.append(await Client.connect(address or self.address, **options))
        return self._clients[-1]

    async def send(self, request, **options):
        client = await self.connect(**options)
        await client.send(request)
        return client

    async def fetch(self, request):
        return await fetch(self.address, request)

    async def begin(self, request=None, **options):
        """Sends a request, and returns its client and its call once the worker has it."""
        client = await self.send(request or wire.post(), **options)
        return client, await self.worker.next_call()

    async def begin_stream(self, request=None, head=wire.STREAM_HEAD, **options):
        """As `begin`, and the response too, once the worker's head has reached the client."""
        client, call = await self.begin(request, **options)
        call.send(head)
        return client, call, await client.read_head()

    async def relay(self, request, answer):
        """One whole exchange: what the worker got and what the client got."""
        client, call = await self.begin(request)
        call.send(answer)
        return call, await client.read_response(call.method)

    async def admin(self, path):
        return await fetch(self.admin_address, wire.get(path))

    async def samples(self, names=""):
        """Parsing is slow, so only the lines that start with one of these names are."""
        lines = (await self.admin("/metrics")).body.decode().splitlines(keepends=True)
        text = "".join(line for line in lines if line.startswith(names))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        samples = await self.samples(name)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def wait_metric(self, name, value):
        async def reached():
            return await self.metric(name) == value

        await until(reached, f"{name} to be {value}")

    async def wait_idle(self, timeout=PATIENCE_S):
        """Fails unless every slot, queue place, body byte and worker connection is let go."""
        held = {}

        async def idle():
            held.update({sample.name: sample.value for sample in await self.samples(HELD)})
            held["worker connections"] = sum(
                not (call.closed or call.is_answered) for call in self.worker.calls
            )
            return not any(held[name] for name in (*HELD, "worker connections"))

        await until(idle, lambda: f"leaked slots to be freed: {held}", timeout)

    def close_clients(self):
        for client in self._clients:
            client.close()


@contextlib.asynccontextmanager
async def running(worker, ready=True, **settings):
    """tailrace attached to a FakeWorker. Leaving fails on a leaked slot, a traceback or an unclean stop."""
    environ = environ_with({"WORKER_URL": worker.url, "LOG_FORMAT": "json"} | settings)
    read_fd, write_fd = os.pipe()
    reader = LogReader(os.fdopen(read_fd, "rb"))
    try:
        with Log(Configuration.read(environ).settings, write_fd) as log:
            tailrace = Tailrace(environ, log, reader, worker)
            try:
                listening = await tailrace.wait_log(event="listening")
                tailrace.address, tailrace.admin_address = listening["address"], listening["admin_address"]
                if ready:
                    await tailrace.wait_log(event="worker_state", state="ready")
                yield tailrace
                tailrace.close_clients()
                # One that is stopping may close its admin port at any moment.
                if not (tailrace.task.done() or tailrace.is_stopping):
                    await tailrace.wait_idle()
            finally:
                tailrace.close_clients()
                tailrace.request_stop()
                tailrace.request_stop()
                status = await asyncio.wait_for(tailrace.task, PATIENCE_S)
    finally:
        os.close(write_fd)
        reader.join()
    assert status == 0
    for line in reader.lines:
        assert line.get("event") != "not_json", line
        assert "Traceback" not in json.dumps(line), line
        assert line.get("level") not in ("error", "critical") or line["event"] in OTHERS_FAULTS, line
