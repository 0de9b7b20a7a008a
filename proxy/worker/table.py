"""The workers, each with an id, and which of them serves."""

import asyncio
from collections.abc import Iterator
from time import monotonic

import msgspec

from proxy.runtime.address import Address, parse_address
from proxy.worker.evidence import Evidence, LostTime
from proxy.worker.launch import Launch, Model
from proxy.worker.probes import Miss, Probes, Reply, is_healthy, read_listing

SECOND_LOOK_S = 0.5
_LOOK_TIMEOUT_S = 2
_MIN_LOOK_PERIOD_S = 0.05


class SavedWorker(msgspec.Struct):
    id: int
    launch: Launch
    listing: list[Model] | None
    is_given_up: bool


class Worker:
    """One run of one worker. A new start, or a changed WORKER_URL, is a new Worker.

    A relay has one object for each id, so an attempt may keep it for as long as it likes.
    """

    def __init__(self, worker_id: int, launch: Launch, health_path: str, lost_s: LostTime) -> None:
        self.id = worker_id
        self.launch = launch
        """A reload can replace it with one that starts the same, such as one with another key."""
        self.address: Address = parse_address(launch.address)
        self.listing: list[Model] | None = None
        """What it serves, if that is known."""
        self.evidence = Evidence()
        self.is_given_up = False
        """The supervisor has taken it out of service, for good. An old relay hears of that too."""
        self.probes = Probes(self.address, lambda: self.launch.key, health_path, lost_s)
        self._turn = asyncio.Lock()
        self._looked_at = float("-inf")
        self._reply: Reply | Miss = Miss.UNKNOWN

    async def is_lost(self, *, looks_twice: bool) -> bool:
        """Tells a dying worker from one that has only failed a request, since both send the same error.

        It does not wait for the supervisor, which gives a failing worker seconds. A silent worker is waited
        for, so the caller bounds this.
        """
        began_at = monotonic()
        while not self.is_given_up:
            reply = await self._look()
            is_busy = reply is Miss.SILENT and self.evidence.output_at > began_at
            if is_healthy(reply) or is_busy or reply is Miss.UNKNOWN:
                if not looks_twice:
                    return self.is_given_up
                looks_twice = False
                await asyncio.sleep(SECOND_LOOK_S)
            elif reply is not Miss.SILENT:
                break
        return True

    async def is_healthy(self) -> bool:
        """By a probe that is sent after this call."""
        return is_healthy(await self._look())

    async def models_for(self, authorization: str | None) -> list[str] | int | None:
        """The names as that caller would see them, else the status that it got, if any. It sets `listing`."""
        reply = await self.probes.models(authorization)
        if isinstance(reply, Miss):
            return None
        if (listing := read_listing(reply.status, reply.body)) is not None:
            self.listing = listing
        return [model.id for model in listing] if listing else reply.status

    async def _look(self) -> Reply | Miss:
        """However many requests ask, they share the next probe."""
        wanted_at = monotonic()
        async with self._turn:
            if self._looked_at < wanted_at:
                await asyncio.sleep(max(0, self._looked_at + _MIN_LOOK_PERIOD_S - monotonic()))
                asked_at = monotonic()
                self._reply = await self.probes.health(_LOOK_TIMEOUT_S)
                self._looked_at = asked_at
            return self._reply


class Workers:
    """The leading relay's supervisor changes it, and an old relay follows through the saved state."""

    def __init__(self, launch: Launch, health_path: str, lost_s: LostTime) -> None:
        self._health_path = health_path
        self._lost_s = lost_s
        self.serving = Worker(0, launch, health_path, lost_s)
        """The one that new attempts go to, also while it is starting.

        From its failure until the next start, this is a worker that has been given up. So read it once a
        request has its slot, and again after each wait.
        """

    def __iter__(self) -> Iterator[Worker]:
        return iter([self.serving])

    def get(self, worker_id: int) -> Worker | None:
        return self.serving if self.serving.id == worker_id else None

    def replace(self, worker_id: int, launch: Launch) -> None:
        self.serving.is_given_up = True
        self.serving = Worker(worker_id, launch, self._health_path, self._lost_s)

    def save(self) -> SavedWorker:
        worker = self.serving
        return SavedWorker(worker.id, worker.launch, worker.listing, worker.is_given_up)

    def restore(self, saved: SavedWorker) -> None:
        if saved.id != self.serving.id:
            self.replace(saved.id, saved.launch)
        worker = self.serving
        worker.launch, worker.listing, worker.is_given_up = saved.launch, saved.listing, saved.is_given_up
