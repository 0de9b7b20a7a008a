"""The listening sockets: systemd's if it passed any, else our own."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass, replace

from proxy.keeper.reloads import listen_for_reloads
from proxy.keeper.systemd import passed_sockets
from proxy.runtime.address import Address, TcpAddress, UnixAddress, address_of, listen, parse_address
from proxy.runtime.values import PREFIX, SettingsError


@dataclass(frozen=True)
class Ports:
    """The listening sockets, for HTTP clients, for the admin routes and for gRPC clients."""

    main: list[socket.socket]
    admin: list[socket.socket]
    grpc: list[socket.socket]
    activated: bool
    """systemd holds the main port, so connections queue there while no tailrace accepts them."""


class Listeners:
    """Opened where the first relay's `hello` asks, since only a relay reads settings. They outlive it."""

    def __init__(self, stack: ExitStack, addresses: dict[str, str | None]) -> None:
        self._addresses = addresses
        self._open = stack.enter_context(ExitStack())
        given = {name: parse_address(address) for name, address in addresses.items() if address}
        ports = self.ports = _open_ports(
            self._open, given["LISTEN"], given["ADMIN_LISTEN"], given.get("GRPC_LISTEN")
        )
        self._bound = {
            "LISTEN": str(address_of(ports.main[0])),
            "ADMIN_LISTEN": str(address_of(ports.admin[0])),
        }
        self.reloads = stack.enter_context(listen_for_reloads(ports.admin[0]))

    def objections_to(self, addresses: dict[str, str | None]) -> list[str]:
        return [
            f"{PREFIX}{name} cannot change from {self._addresses.get(name) or 'unset'} "
            f"to {address or 'unset'} in a reload. Restart tailrace for that."
            for name, address in addresses.items()
            if address not in {self._addresses.get(name), self._bound.get(name, "")}
        ]

    def close_ports(self) -> None:
        self._open.close()


def _open_ports(
    stack: ExitStack, main_address: Address, admin_address: Address, grpc_address: Address | None
) -> Ports:
    main, admin = passed_sockets()
    for passed in (*main, *admin):
        stack.enter_context(passed)
    if (
        isinstance(grpc_address, TcpAddress)
        and grpc_address.host == "0.0.0.0"
        and socket.has_dualstack_ipv6()
    ):
        grpc_address = replace(grpc_address, host="::")  # to gRPC servers, either wildcard means both
    return Ports(
        # Anyone who can reach a loopback port can use it; a socket's folder can narrow that.
        main or _bind(stack, "LISTEN", main_address, 0o666),
        admin or _bind(stack, "ADMIN_LISTEN", admin_address, 0o660),
        _bind(stack, "GRPC_LISTEN", grpc_address, None) if grpc_address else [],
        activated=bool(main),
    )


def _bind(stack: ExitStack, name: str, address: Address, unix_mode: int | None) -> list[socket.socket]:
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
