"""What passes from one relay to the next, by way of the keeper, and to old relays as it changes.

Relays of different releases read each other's state and reports. So a field that is added needs a default, a
field that a reader does not know is passed over, and a value that it does not know costs only its own part.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Protocol, TypeVar

import msgspec
import structlog

from proxy.runtime.channel import Channel, Message

log = structlog.get_logger()

StructT = TypeVar("StructT", bound=msgspec.Struct)

_QUIET_S = 60


class Saveable(Protocol):
    """It saves a struct, and restores from one of the same type."""

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


class PartReader:
    """Reads what a relay of another release may have written."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """An unknown value ends the block. It may come again four times a second, but is not logged so."""
        try:
            yield
        except (msgspec.ValidationError, ValueError) as error:
            if monotonic() - self._logged_at.get(name, -math.inf) >= _QUIET_S:
                self._logged_at[name] = monotonic()
                message = f"This release cannot read a part of what another left, and does without: {error}"
                log.warning("state_part_lost", part=name, message=message)

    def fields(self, name: str, written: Message, kind: type[StructT]) -> StructT:
        """Each field is a part, and has a default for when it is lost."""
        values = {}
        for field in msgspec.structs.fields(kind):
            if field.name in written:
                with self.part(f"{name}.{field.name}"):
                    values[field.name] = msgspec.convert(written[field.name], field.type, str_keys=True)
        return kind(**values)


class SavedState:
    def __init__(self, keeper: Channel) -> None:
        self.parts: dict[str, Saveable] = {}
        self.reader = PartReader()
        self.revision = 0
        self._keeper = keeper
        self._sent: Message | None = None
        self._saving = False
        self._due: asyncio.Handle | None = None
        self._after_saving: list[tuple[str, Message]] = []

    def restore(self, state: Message) -> set[str]:
        """Returns the names of the parts that stay as they were."""
        lost = set(self.parts)
        for name, part in self.parts.items():
            if name in state:
                with self.reader.part(name):
                    part.restore(msgspec.convert(state[name], type(part.save())))
                    lost.remove(name)
        self.revision = state["revision"]
        return lost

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

    def send_after_saving(self, operation: str, /, **fields: object) -> None:
        """For a message to an old relay that must not overtake the news of a change."""
        if self._due:
            self._after_saving.append((operation, fields))
        else:
            self._keeper.send(operation, **fields)

    def save(self, now: float = 0) -> None:
        self._due = None
        if not self._saving:
            return
        state = {name: msgspec.to_builtins(part.save()) for name, part in self.parts.items()}
        if state != self._sent:
            self._sent, self.revision = state, self.revision + 1
            self._keeper.send("save", state={**state, "revision": self.revision})
        for operation, fields in self._after_saving:
            self._keeper.send(operation, **fields)
        self._after_saving.clear()
