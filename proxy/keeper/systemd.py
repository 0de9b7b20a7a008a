"""What tailrace tells systemd (sd_notify(3)), and the sockets that systemd gives it (sd_listen_fds(3))."""

import os
import socket
from contextlib import suppress

from proxy.runtime.values import SettingsError

_FIRST_PASSED_FD = 3
_PERIOD_S = 1
# Renewed every period, so it runs out only if the loop stops. tailrace's own timeouts bound the rest.
_EXTENSION_USEC = 30_000_000


def _is_for_us(pid_variable: str) -> bool:
    return os.environ.get(pid_variable, str(os.getpid())) == str(os.getpid())


def passed_sockets() -> tuple[list[socket.socket], list[socket.socket]]:
    """Those for clients, and those whose FileDescriptorName is `admin`."""
    main: list[socket.socket] = []
    admin: list[socket.socket] = []
    count = os.environ.get("LISTEN_FDS", "")
    if count.isdecimal() and "LISTEN_PID" in os.environ and _is_for_us("LISTEN_PID"):
        names = os.environ.get("LISTEN_FDNAMES", "").split(":")
        for number in range(int(count)):
            (admin if names[number : number + 1] == ["admin"] else main).append(_adopt(number))
    return main, admin


def _adopt(number: int) -> socket.socket:
    with suppress(OSError):
        passed = socket.socket(fileno=_FIRST_PASSED_FD + number)
        if passed.type == socket.SOCK_STREAM and passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            passed.set_inheritable(False)
            return passed
    raise SettingsError("systemd passed a socket that is not listening. Use ListenStream= with Accept=no.")


class Notifier:
    """Does nothing outside systemd. Called from the keeper's loop, so a stuck one starves the watchdog."""

    def __init__(self) -> None:
        path = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + path[1:] if path.startswith("@") else path
        watchdog_usec = os.environ.get("WATCHDOG_USEC", "")
        self._watched = watchdog_usec.isdecimal() and _is_for_us("WATCHDOG_PID")
        self.watchdog_s = int(watchdog_usec) / 1e6 if self._watched else float("inf")
        self._period_s = min(_PERIOD_S, self.watchdog_s / 4)
        self._socket = (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) if path else None
        )
        self._was_ready = False
        self._sent: tuple[object, ...] = ()
        self._sent_at = float("-inf")

    def update(self, now: float, status: str, *, ready: bool, stopping: bool) -> None:
        """A change of readiness goes out at once, and the status line with it or each period."""
        news = (ready, stopping)
        if news == self._sent and now - self._sent_at < self._period_s:
            return
        lines = ["WATCHDOG=1"] if self._watched else []
        if stopping:
            lines.append("STOPPING=1")
        elif ready and not self._was_ready:
            lines.append("READY=1")
        if stopping or not (ready or self._was_ready):
            lines.append(f"EXTEND_TIMEOUT_USEC={_EXTENSION_USEC}")
        if self.say(status, *lines):
            self._sent, self._sent_at = news, now
            self._was_ready |= ready

    def say(self, status: str, *lines: str) -> bool:
        """Returns False if systemd is too busy to take it."""
        message = "\n".join([*lines, f"STATUS={' '.join(status.split())}"])
        with suppress(OSError):
            return bool(self._socket and self._socket.sendto(message.encode(errors="replace"), self._address))
        return False

    def close(self) -> None:
        if self._socket:
            self._socket.close()
