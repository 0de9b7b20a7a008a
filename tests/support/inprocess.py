"""tailrace on the test's own event loop."""

import asyncio
import contextlib
import json
import os
import signal

from proxy.handover.link import KeeperLink
from proxy.keeper.program import Program, own_relay_command
from proxy.keeper_process import Keeper
from proxy.report.log import Log
from proxy.service import Service
from proxy.settings import Configuration
from tests.support.driver import Driver
from tests.support.logs import LogReader
from tests.support.process import environ_with
from tests.support.waiting import PATIENCE_S, until

OTHERS_FAULTS = (
    "request",
    "worker_state",
    "worker_output",
    "worker_crashed",
    "restart_command_failed",
    "gpu_lost",
)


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


class Tailrace(Driver):
    """A keeper and its relay."""

    def __init__(self, environ, process_log, log, worker):
        super().__init__(log, worker)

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

    def request_stop(self):
        self.is_stopping = True
        self._keeper.request_stop()

    async def wait_log(self, count=1, **fields):
        def enough():
            if self.task.done():
                self.task.result()
            return len(self.log.find(**fields)) >= count

        await until(enough, lambda: f"{count} log lines like {fields}:\n{self.log.tail()}")
        return self.log.find(**fields)[count - 1]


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
                await tailrace.wait_listening()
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
