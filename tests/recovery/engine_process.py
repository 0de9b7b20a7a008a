"""The fake engine as a process: python -m tests.recovery.engine_process SOCKET FOLDER

It never finishes a request's first attempt, and notes it in FOLDER under the request's id.
"""

import asyncio
import json
import sys
from pathlib import Path

from tests.support import wire
from tests.support.engine import Engine
from tests.support.fake_worker import FakeWorker


class UnfinishingEngine(Engine):
    def __init__(self, worker, folder):
        super().__init__(worker)
        self._folder = folder

    def answer_to(self, call):
        note = self._folder / call.header("X-Request-Id")
        if note.exists():
            return super().answer_to(call)
        note.touch()
        if not json.loads(call.body)["stream"]:
            return b""
        return wire.STREAM_HEAD + b"".join(map(wire.chunk, self.events_for(call)[:6]))


async def main(path, folder):
    worker = FakeWorker(path)
    UnfinishingEngine(worker, Path(folder))
    await worker.listen()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
