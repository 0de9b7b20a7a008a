"""The stub worker, with a journal of what it saw. Unlike tailrace's log, that loses no line to a kill.

python journaling_worker.py JOURNAL VARIANT --uds PATH
"""

import fcntl
import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support import stub_worker

_DYING_S = 0.1  # so that a start which does not wait for the end of this one is caught


def has_hung_up(connection):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def main():
    path, variant = sys.argv.pop(1), sys.argv.pop(1)
    journal = os.open(path, os.O_WRONLY | os.O_APPEND)
    at_work, counting = set(), threading.Lock()

    def note(event, **fields):
        entry = {"event": event, "pid": os.getpid(), "at": time.monotonic(), **fields}
        os.write(journal, json.dumps(entry).encode() + b"\n")

    def die(*_):
        note("terminated")
        time.sleep(_DYING_S)
        os._exit(0)

    class Handler(stub_worker.Handler):
        def generate(self, asked, chat):
            if self.headers["User-Agent"] == "tailrace-probe":  # it takes no slot
                super().generate(asked, chat)
                return
            with counting:
                others = sum(not has_hung_up(connection) for connection in at_work)
                at_work.add(self.connection)
            note("request", request_id=self.headers["X-Request-Id"], inflight=others + 1)
            try:
                super().generate(asked, chat)
            finally:
                self.stop_counting()

        def stop_counting(self):
            with counting:
                at_work.discard(self.connection)

        # tailrace may give the slot away as soon as it has the last bytes.
        def answer(self, status, document):
            self.stop_counting()
            super().answer(status, document)

        def event(self, data):
            if data == "[DONE]":
                self.stop_counting()
            super().event(data)

    signal.signal(signal.SIGTERM, die)
    try:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("second_worker")
    note("launched", variant=variant)
    if variant == "broken":
        sys.exit("RuntimeError: this command is broken")
    stub_worker.Handler = Handler
    stub_worker.main()


if __name__ == "__main__":
    main()
