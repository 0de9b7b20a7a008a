"""A socket that systemd holds, without systemd."""

import socket
import subprocess
import sys

from tests.support import alterations, wire
from tests.support.blocking import send
from tests.support.logs import LogReader
from tests.support.process import ROOT, STUB, altered, environ_with
from tests.support.waiting import eventually

PASS_ON = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
os.execv(sys.executable, [sys.executable, "-m", "proxy"])
"""


def test_a_client_that_connected_just_before_a_stop_is_served_and_a_later_one_waits(socket_dir):
    environ = environ_with({"WORKER_COMMAND": f"{STUB} --uds {{socket}}", "HOLD_TIMEOUT": 60})
    # The test has to hear of the stop and send its request within that time.
    environ = altered(environ | {"TMPDIR": str(socket_dir)}, alterations.more_time_for_last_requests)
    with socket.create_server(("127.0.0.1", 0)) as held:
        command = [sys.executable, "-c", PASS_ON, str(held.fileno())]
        options = {"cwd": ROOT, "env": environ, "pass_fds": [held.fileno()], "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **options) as keeper:
            try:
                log = LogReader(keeper.stdout)
                log.wait(20, state="ready")
                listening = log.wait(1, event="listening")
                with socket.create_connection(held.getsockname(), 10) as early:
                    send(listening["address"], "GET", "/health").close()  # so `early` has been accepted
                    keeper.terminate()
                    eventually(lambda: log.find(event="draining"))
                    early.sendall(wire.get("/v1/models"))
                    assert early.recv(12) == b"HTTP/1.1 200"
                with socket.create_connection(held.getsockname(), 10) as late:
                    assert keeper.wait(20) == 0
                    accepted, address = held.accept()
                    accepted.close()
                    assert address == late.getsockname()
                log.join()
            finally:
                keeper.terminate()
