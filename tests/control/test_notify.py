"""The notification protocol, without root. tests/system/ has the same against a real systemd."""

import signal
import socket

from tests.support.process import SERVE, managed
from tests.support.waiting import PROCESS_S


def test_systemd_hears_of_the_load_readiness_and_the_stop_in_order(socket_dir):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(socket_dir / "notify"))
        systemd.settimeout(PROCESS_S)

        def hear_until(wanted):
            heard = [systemd.recv(4096).decode()]
            while wanted not in heard[-1]:
                heard.append(systemd.recv(4096).decode())
            return heard

        script = f"until test -e {socket_dir}/loaded; do sleep 0.02; done; {SERVE}"
        env = {"NOTIFY_SOCKET": str(socket_dir / "notify"), "WATCHDOG_USEC": "400000"}
        with managed(socket_dir, script, env=env) as tailrace:
            early = hear_until("STATUS=Worker starting")
            (socket_dir / "loaded").touch()
            *loading, ready = early + hear_until("READY=1")
            assert all("EXTEND_TIMEOUT_USEC=" in message and "WATCHDOG=1" in message for message in loading)
            assert "STATUS=Ready." in ready
            assert systemd.recv(4096) == b"WATCHDOG=1\nSTATUS=Ready. Open requests: 0."
            tailrace.send_signal(signal.SIGTERM)
            assert "EXTEND_TIMEOUT_USEC=" in hear_until("STOPPING=1")[-1]
            assert tailrace.wait() == 0
