import os
import signal
import sys
from urllib.request import urlopen

import pytest

from tests.support.process import ROOT, TailraceProcess

STAND_IN = [sys.executable, ROOT / "tests/demo/stand_in_worker.py", "serve", "{model}"]


@pytest.mark.parametrize("where", [["--uds", "{socket}"], ["--port", "{port}"]], ids=["unix", "tcp"])
def test_the_worker_is_started_in_its_own_group_restarted_and_stopped(where):
    with TailraceProcess("serve", "--", *STAND_IN, *where, MODEL="m") as tailrace:
        tailrace.wait_ready()
        [worker] = tailrace.descendants()
        assert os.getpgid(worker.pid) == worker.pid
        worker.kill()
        tailrace.wait_ready(count=2)
        with urlopen(tailrace.url + "/v1/models") as answer:
            assert b'"m"' in answer.read()
        tailrace.send_signal(signal.SIGINT)
        assert tailrace.wait() == 0


def test_a_worker_that_never_starts_ends_in_exit_1():
    with TailraceProcess(WORKER_COMMAND="false {socket}", START_ATTEMPTS=1) as tailrace:
        assert tailrace.wait() == 1
