"""The relays: the one that leads, those that finish their requests, and the mail between them."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from proxy.keeper.program import Program
from proxy.keeper.relay import GoneError, RelayProcess, Spawn
from proxy.runtime.channel import Handler, Message
from proxy.runtime.tasks import Changes, forever, within

_RETIRE_S = 5
_ANSWER_S = 1
_MAX_MAIL = 1000


class Relays:
    """It does not read the relays' state, reports and claims, so that their form can change."""

    def __init__(self, spawn: Spawn, tasks: asyncio.TaskGroup, changes: Changes, shared_file: int) -> None:
        self._spawn = spawn
        self._tasks = tasks
        self._changes = changes
        self.shared_file = shared_file
        """In memory. Every relay gets its descriptor."""
        self._mail: deque[tuple[str, Message]] = deque(maxlen=_MAX_MAIL)
        self._claims: dict[RelayProcess, dict[int, Message]] = {}
        """Old relays' slots and places in the queue, by their numbers. Each new leader gets them."""
        self.all: list[RelayProcess] = []
        self.old: list[RelayProcess] = []
        self.leader: RelayProcess | None = None
        self.state: Message | None = None
        """The last that a leader saved."""

    def start(self, program: Program) -> RelayProcess:
        relay = RelayProcess(program, self._spawn)
        relay.on_news = self._changes.announce
        relay.channel.handlers["tell_leader"] = lambda message: self.tell_leader(
            "from_old", relay=relay.pid, report=message["report"]
        )
        relay.channel.handlers["claims"] = partial(self._note_claims, relay)
        self.all.append(relay)
        self._tasks.create_task(self._watch(relay), name=f"relay {relay.pid}")
        return relay

    def tell_leader(self, operation: str, /, **fields: object) -> None:
        """While there is none, the message waits for the next."""
        self._mail.append((operation, fields))
        self._deliver()

    def note(self, level: str, event: str, **fields: object) -> None:
        """A log line. The relay writes it, since it knows the log's format."""
        self.tell_leader("note", level=level, event=event, fields=fields)

    async def hand_over(self, new: RelayProcess, orders: dict[str, Handler], **news: object) -> None:
        """Connections wait in the kernel's queue for the few milliseconds in which neither accepts."""
        earlier = self.leader
        retired = await self._retire(earlier) if earlier else None
        self.leader = new
        orders = orders | {"save": self._save, "ask_old": self._ask_old, "answer_claim": self._answer_claim}
        new.channel.handlers |= {name: partial(self._obey, new, order) for name, order in orders.items()}
        for relay, claims in self._claims.items():
            new.channel.send("claims", relay=relay.pid, made=list(claims.items()), silent_s=relay.silent_s)
        old = [relay.pid for relay in self.old]
        new.remarks = await new.call("lead", state=self.state, retired=retired, old=old, **news)
        if earlier and not retired:
            new.remarks.append(f"The old relay {earlier.fate}, so its open requests were cut.")
        new.serving_since, new.silent_s = monotonic(), 0
        self._deliver()

    def _obey(self, relay: RelayProcess, order: Handler, message: Message) -> Any:
        """A relay's last orders can cross its retirement. They get no answer, which it might act on."""
        return order(message) if relay is self.leader else forever()

    async def _retire(self, relay: RelayProcess) -> Message | None:
        self.leader = None
        self.old.append(relay)
        try:
            async with asyncio.timeout(_RETIRE_S):
                last: Message = await relay.call("retire")
        except (TimeoutError, GoneError):
            relay.kill("did not hand over")
            return None
        self._save(last)
        return {"relay": relay.pid, "report": last["report"]}

    def _save(self, message: Message) -> None:
        self.state = message["state"]
        for relay in self.old:
            relay.channel.send("mirror", state=self.state)

    def _note_claims(self, relay: RelayProcess, message: Message) -> None:
        """Not by mail, since a later leader gets the claims as they stand by then."""
        claims = self._claims.setdefault(relay, {})
        claims.update(message.get("made", ()))
        for number in message.get("ended", ()):
            del claims[number]
        if self.leader:
            self.leader.channel.send("claims", **message, relay=relay.pid)

    def _answer_claim(self, message: Message) -> None:
        """One that has ended meanwhile gets no answer, and the leader is about to hear of its end."""
        for relay, claims in self._claims.items():
            if relay.pid == message["relay"] and (claim := claims.get(message["number"])):
                claim.update(message["answer"])
                relay.channel.send("claim_answered", number=message["number"], answer=message["answer"])

    async def _ask_old(self, message: Message) -> list[object]:
        """The answers that come in time. A frozen relay must not hold the others up."""
        answers = []

        async def ask(relay: RelayProcess) -> None:
            with suppress(GoneError):
                answers.append(await relay.call("from_leader", question=message["question"]))

        async with asyncio.TaskGroup() as tasks:
            for relay in self.old:
                tasks.create_task(within(_ANSWER_S, ask(relay)), name="question to an old relay")
        return answers

    def _deliver(self) -> None:
        while self._mail and (leader := self.leader) and leader.serving_since and not leader.fate:
            operation, fields = self._mail.popleft()
            leader.channel.send(operation, **fields)

    async def _watch(self, relay: RelayProcess) -> None:
        await relay.watch()
        self.all.remove(relay)
        if relay in self._claims:
            self._note_claims(relay, {"ended": list(self._claims[relay])})
            del self._claims[relay]
        if relay in self.old:
            self.old.remove(relay)
            self.tell_leader("old_gone", relay=relay.pid)
            if relay.exit:
                self.note("info", "old_relay_finished", pid=relay.pid)
            else:
                message = f"An old relay {relay.fate}, and its open requests were cut."
                self.note("error", "old_relay_lost", pid=relay.pid, message=message)
        self._changes.announce()
