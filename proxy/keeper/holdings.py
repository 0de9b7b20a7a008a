"""What outlives every relay: the ports, the run folder and the worker's processes."""

import os
from contextlib import ExitStack

from proxy.keeper.ports import open_ports
from proxy.keeper.processes import Note, Processes
from proxy.keeper.reloads import listen_for_reloads
from proxy.keeper.run_folder import run_folder
from proxy.runtime.address import address_of, parse_address
from proxy.runtime.channel import Message
from proxy.runtime.values import PREFIX, SettingsError


class Holdings:
    """Opened as the first relay's `hello` asks, since only a relay reads settings."""

    def __init__(self, stack: ExitStack, hello: Message, note: Note) -> None:
        addresses = self._addresses = hello["addresses"]
        self._managed: bool = hello["managed"]
        self.stop_timeout_s: float = hello["stop_timeout_s"]
        self._listeners = stack.enter_context(ExitStack())
        self.ports = open_ports(
            self._listeners,
            parse_address(addresses["LISTEN"]),
            parse_address(addresses["ADMIN_LISTEN"]),
            parse_address(addresses["GRPC_LISTEN"]) if addresses["GRPC_LISTEN"] else None,
        )
        self._bound = {
            "LISTEN": str(address_of(self.ports.main[0])),
            "ADMIN_LISTEN": str(address_of(self.ports.admin[0])),
        }
        self.reloads = stack.enter_context(listen_for_reloads(self.ports.admin[0]))
        self.processes = Processes(stack.enter_context(run_folder()) if self._managed else None, note)

    def check(self, hello: Message) -> None:
        """Refuses the settings of a later relay that would need other holdings."""
        problems = [
            f"{PREFIX}{name} cannot change from {self._addresses.get(name) or 'unset'} "
            f"to {address or 'unset'} in a reload. Restart tailrace for that."
            for name, address in hello["addresses"].items()
            if address not in {self._addresses.get(name), self._bound.get(name, "")}
        ]
        if hello["managed"] != self._managed:
            change = "a managed worker to an attached" if self._managed else "an attached worker to a managed"
            problems.append(
                f"A reload cannot change from {change} one. "
                f"Put {PREFIX}WORKER_URL and {PREFIX}WORKER_COMMAND back, or restart tailrace."
            )
        if problems:
            raise SettingsError("\n".join(problems))

    def descriptors(self) -> list[int]:
        return [listening.fileno() for listening in (*self.ports.main, *self.ports.admin, *self.ports.grpc)]

    def describe(self) -> Message:
        folder, tree = self.processes.folder, self.processes.tree
        return {
            "main_ports": len(self.ports.main),
            "admin_ports": len(self.ports.admin),
            "activated": self.ports.activated,
            "folder": folder and os.fspath(folder.path),
            "mark": tree and tree.mark,
        }

    def close_ports(self) -> None:
        self._listeners.close()
