"""The listening sockets: systemd's if it passed any, else our own."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass

from proxy.keeper.systemd import passed_sockets
from proxy.runtime.address import Address, UnixAddress, listen
from proxy.runtime.values import PREFIX, SettingsError


@dataclass(frozen=True)
class Ports:
    """The listening sockets, for clients and for the admin routes."""

    main: list[socket.socket]
    admin: list[socket.socket]
    activated: bool
    """systemd holds the main port, so connections queue there while no tailrace accepts them."""


def open_ports(stack: ExitStack, main_address: Address, admin_address: Address) -> Ports:
    main, admin = passed_sockets()
    for passed in (*main, *admin):
        stack.enter_context(passed)
    return Ports(
        # Anyone who can reach a loopback port can use it; a socket's folder can narrow that.
        main or _bind(stack, "LISTEN", main_address, 0o666),
        admin or _bind(stack, "ADMIN_LISTEN", admin_address, 0o660),
        activated=bool(main),
    )


def _bind(stack: ExitStack, name: str, address: Address, unix_mode: int) -> list[socket.socket]:
    try:
        sockets = listen(address, unix_mode)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise SettingsError(
            f"{PREFIX}{name}: cannot listen on {address}: {cause}. "
            f"Free that address or choose another, as in {PREFIX}{name}=127.0.0.1:9080"
        ) from None
    for listening in sockets:
        stack.enter_context(listening)
    if isinstance(address, UnixAddress):
        stack.callback(address.path.unlink, missing_ok=True)
    return sockets
