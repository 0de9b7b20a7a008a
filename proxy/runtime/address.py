"""Socket addresses: as operators write them, and as listening sockets."""

import errno
import ipaddress
import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

MAX_SOCKET_PATH_BYTES = 107  # sizeof(sun_path), less its NUL
BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class TcpAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class UnixAddress:
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"


Address = TcpAddress | UnixAddress


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def parse_address(text: str) -> Address:
    """Reads `host:port`, `:port`, `port`, `http://host[:port][/v1]`, `unix:PATH` or `/PATH`."""
    if text.startswith(("unix:", "/")):
        return _parse_unix(text.removeprefix("unix:").removeprefix("//"))
    if text.isdecimal():
        text = f"127.0.0.1:{text}"
    elif text.startswith(":") and not text.startswith("::"):
        text = f"0.0.0.0{text}"
    has_scheme = "://" in text
    url = urlsplit(text if has_scheme else f"http://{text}")
    if url.scheme != "http":
        raise ValueError("only plain http and unix: addresses work, since tailrace does no TLS")
    if url.path.rstrip("/") not in ("", "/v1") or url.query or "@" in url.netloc:
        raise ValueError("give the host and port alone, with no path, query or password")
    try:
        port = url.port
    except ValueError:
        raise ValueError("the port must be a number up to 65535; an IPv6 host needs brackets") from None
    if not url.hostname or " " in url.hostname or (port is None and not has_scheme):
        raise ValueError("it needs a host and a port")
    try:
        url.hostname.encode("idna")
    except UnicodeError:
        raise ValueError("the host is not a valid name or IP address") from None
    return TcpAddress(url.hostname, 80 if port is None else port)


def _parse_unix(path: str) -> UnixAddress:
    if not path:
        raise ValueError("it needs a path after unix:")
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"Linux limits a socket's path to {MAX_SOCKET_PATH_BYTES} bytes")
    return UnixAddress(Path(path))


def address_of(listening: socket.socket) -> Address:
    name = listening.getsockname()
    if listening.family == socket.AF_UNIX:
        return UnixAddress(Path(os.fsdecode(name)))
    return TcpAddress(name[0], name[1])


def listen(address: Address, unix_mode: int | None) -> list[socket.socket]:
    """Binds one socket for each address that the host stands for. Without a mode, the umask decides."""
    if isinstance(address, UnixAddress):
        remove_stale_socket(address.path)
        listening = socket.create_server(str(address.path), family=socket.AF_UNIX, backlog=BACKLOG)
        if unix_mode is not None:
            address.path.chmod(unix_mode)
        return [listening]
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    sockets = []
    with ExitStack() as unwinding:
        for family, name in dict.fromkeys((entry[0], entry[4]) for entry in found):
            try:
                listening = socket.create_server(
                    name, family=family, backlog=BACKLOG, dualstack_ipv6=address.host == "::"
                )
            except OSError as error:
                # `localhost` also names ::1 on hosts that have IPv6 switched off.
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            sockets.append(unwinding.enter_context(listening))
        unwinding.pop_all()
    if not sockets:
        raise OSError(errno.EADDRNOTAVAIL, "This machine has no such address")
    return sockets


def remove_stale_socket(path: Path) -> None:
    """Removes a socket file that nothing listens on. Any other file is left alone."""
    if not path.is_socket():
        return
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink(missing_ok=True)
