"""A real keeper and its relays, asked from the test's event loop."""

import asyncio
import contextlib
import json

import psutil

from tests.control.admin_port import status
from tests.support import wire
from tests.support.inprocess import Tailrace
from tests.support.process import TailraceProcess, is_alive
from tests.support.waiting import until

START_S = 20  # a relay's start, on a busy machine
COMPLETIONS = "/v1/completions"
DONE = wire.chunk(b"data: [DONE]\n\n") + wire.LAST_CHUNK


def ask(request_id, padding=0, **fields):
    body = json.dumps({"prompt": "x" * padding, "stream": True, **fields}).encode()
    return wire.post(COMPLETIONS, body, [("X-Request-Id", request_id)])


def token(text, finish_reason=None):
    choice = {"index": 0, "text": text, "finish_reason": finish_reason}
    event = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m", "choices": [choice]}
    return wire.chunk(b"data: %b\n\n" % json.dumps(event).encode())


async def finish(call, response):
    call.send(token("end", "stop"), DONE)
    await response.read_to_end()
    assert (response.ending, response.body.endswith(b"[DONE]\n\n")) == ("complete", True)


class Instance(Tailrace):
    def __init__(self, process, worker):
        self.process, self.log, self.worker = process, process.log, worker
        self._clients = []

    async def wait_log(self, count=1, **fields):
        return await asyncio.to_thread(self.process.wait_log, START_S, count, **fields)

    async def reload(self, *args, **options):
        """Returns the relay that it retired."""
        old = await self.leader()
        ran = await asyncio.to_thread(self.process.reload, *args, **options)
        assert ran.returncode == 0, ran.stderr
        return old

    async def leader(self):
        return psutil.Process((await status(self))["pid"])


async def until_gone(process):
    await until(lambda: not is_alive(process), f"process {process.pid} to exit", START_S)


@contextlib.asynccontextmanager
async def attached(worker, **settings):
    with TailraceProcess(WORKER_URL=worker.url, **{"DRAIN_TIMEOUT": "1"} | settings) as process:
        instance = Instance(process, worker)
        try:
            await asyncio.to_thread(process.wait_ready, START_S)
            instance.address, instance.admin_address = process.address, process.admin_address
            yield instance
        finally:
            instance.close_clients()
    assert not process.log.find(event="internal_error") + process.log.find(event="not_json")
