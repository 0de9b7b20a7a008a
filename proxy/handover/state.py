"""What passes from one relay to the next, by way of the keeper, and to old relays as it changes.

Relays of different releases read each other's state. So a field that is added needs a default, and a field
that a reader does not know is passed over.
"""

import asyncio
from typing import Any, Protocol

import msgspec

from proxy.runtime.channel import Channel, Message


class Part(Protocol):
    """It saves a struct, and restores from one of the same type."""

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


class State:
    def __init__(self, keeper: Channel) -> None:
        self.parts: dict[str, Part] = {}
        self.revision = 0
        self._keeper = keeper
        self._sent: Message | None = None
        self._saving = False
        self._due: asyncio.Handle | None = None

    def read(self, state: Message) -> dict[str, object]:
        """Raises `msgspec.ValidationError` for the state of a release that is too different."""
        return {
            name: msgspec.convert(state[name], type(part.save()))
            for name, part in self.parts.items()
            if name in state
        }

    def restore(self, state: Message) -> None:
        for name, saved in self.read(state).items():
            self.parts[name].restore(saved)
        self.revision = state["revision"]

    def is_known_at(self, revision: int) -> bool:
        """Whether a relay that has this revision has heard of every change."""
        return self._due is None and revision >= self.revision

    def begin_saving(self) -> None:
        self._saving = True
        self.save_soon()

    def end_saving(self) -> Message:
        self.save()
        self._saving = False
        return {**(self._sent or {}), "revision": self.revision}

    def save_soon(self) -> None:
        """Not at once, since the caller may be halfway through its change."""
        if self._saving and self._due is None:
            self._due = asyncio.get_running_loop().call_soon(self.save)

    def save(self, now: float = 0) -> None:
        self._due = None
        if not self._saving:
            return
        state = {name: msgspec.to_builtins(part.save()) for name, part in self.parts.items()}
        if state != self._sent:
            self._sent, self.revision = state, self.revision + 1
            self._keeper.send("save", state={**state, "revision": self.revision})
