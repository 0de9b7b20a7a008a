"""Who listens at the worker's address. These calls block, so run them in a thread."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from proxy.runtime.address import Address, TcpAddress, UnixAddress
from proxy.runtime.process import lacks_descriptors
from proxy.runtime.sockets import peer_of

_CONNECT_TIMEOUT_S = 1


def _connect(address: Address) -> socket.socket:
    if isinstance(address, TcpAddress):
        return socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT_S)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_CONNECT_TIMEOUT_S)
        connection.connect(str(address.path))
    except OSError:
        connection.close()
        raise
    return connection


@contextmanager
def _errors_mean_no() -> Iterator[None]:
    """All but a lack of descriptors, with which the question was never asked."""
    try:
        yield
    except (OSError, psutil.Error) as error:
        if lacks_descriptors(error):
            raise


def is_taken(address: Address) -> bool:
    with _errors_mean_no(), _connect(address):
        return True
    return False


def stranger_listens(address: Address, our_pids: set[int]) -> bool:
    """False unless it is certain: a worker that runs as another user hides its sockets from us."""
    with _errors_mean_no(), _connect(address) as connection:
        if isinstance(address, UnixAddress):
            pid = peer_of(connection).pid
            # 0 is a process of another container. Some sandboxes answer with the asker's own pid.
            return pid == 0 or (pid not in {*our_pids, os.getpid()} and psutil.pid_exists(pid))
        reached = (connection.getpeername()[0], "0.0.0.0", "::")
        owners = {
            entry.pid
            for entry in psutil.net_connections("tcp")
            if entry.status == psutil.CONN_LISTEN
            and entry.laddr[1:] == (address.port,)
            and entry.laddr
            and entry.laddr.ip in reached
        }
        if None in owners:
            for pid in our_pids:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).num_fds()  # raises if the hidden owner might be this one
        # With SO_REUSEPORT, which vLLM sets, ours and a stranger's can share the port.
        return bool(owners - our_pids)
    return False
