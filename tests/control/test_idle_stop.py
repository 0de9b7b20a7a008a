"""systemd hears of a stop that is over before the next tick."""

import signal
import socket

from tests.support.process import TailraceProcess
from tests.support.waiting import PROCESS_S


def test_an_idle_stop_is_announced_before_the_last_status(socket_dir):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(socket_dir / "notify"))
        systemd.settimeout(PROCESS_S)
        env = {"NOTIFY_SOCKET": systemd.getsockname()}
        with TailraceProcess(env=env, WORKER_URL=f"unix:{socket_dir}/w") as tailrace:
            # The first message comes from a tick, so the next tick is as far off as it can be.
            heard = [systemd.recv(4096)]
            tailrace.send_signal(signal.SIGTERM)
            while b"STATUS=Stopped." not in heard[-1]:
                heard.append(systemd.recv(4096))
            assert tailrace.wait() == 0
        assert any(b"STOPPING=1" in message for message in heard)
