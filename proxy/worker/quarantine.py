"""Which request bodies are suspected of killing the worker, and which are refused for having done so.

It holds their digests, and never a body. `relay/trials.py` lets the suspects in.
"""

import asyncio
from collections.abc import Callable
from time import time

import msgspec
import structlog

from proxy.exchange import QUARANTINED, Ending, Exchange, JsonObject
from proxy.runtime.tasks import within
from proxy.runtime.values import moment
from proxy.worker.evidence import Casualty
from proxy.worker.table import Worker

log = structlog.get_logger()

SETTLE_S = 1
"""A request that came this shortly before a trial could be what killed the worker in it."""
_TRIED_ALONE = 16
_MAX_SUSPECTS, _MAX_CULPRITS, _MAX_EXCUSED = 4096, 256, 16
_VERDICT_S = 30  # a dead engine's server exits within seconds, or fails its health probe for ten
_POLL_S = 0.02


class Suspect(msgspec.Struct):
    """A body that was at the worker when that died."""

    request_id: str
    at: float
    worker_id: int
    """These three are of its first crash. The time is in seconds since the epoch."""
    crashes: int = 0
    deaths_alone: int = 0
    events: int = 0
    had_s: float = 0
    """How far it had come."""
    in_dump: int = 0
    """As in `Dump.weights`."""
    distance_s: float = 0
    """Between its sending and the death. Most deadly requests kill in their prefill, or soon after."""
    goes_alone: bool = False

    @property
    def likelihood(self) -> tuple[int, int, float]:
        return self.crashes, self.in_dump, -self.distance_s

    def is_near_its_point(self, after_s: float) -> bool:
        return self.had_s / 2 <= after_s <= self.had_s * 1.5


class Culprit(msgspec.Struct):
    request_id: str
    first_at: float
    """Both of its first crash."""
    last_request_id: str
    client: str | None
    at: float


class SavedQuarantine(msgspec.Struct):
    suspects: dict[str, Suspect] = {}
    culprits: dict[str, Culprit] = {}
    """Both by digest, oldest first."""
    convictions: int = 0
    judged: int = 0
    """The id of the last worker whose end has been judged."""
    excused: list[int] = []
    """The latest workers that died while a suspect was tried, which costs the others no attempt."""


class Quarantine:
    """The leading relay judges, and an old relay follows through the saved state."""

    def __init__(self, lasts_s: float, on_change: Callable[[], None]) -> None:
        self._lasts_s, self._on_change = lasts_s, on_change
        self.restore(SavedQuarantine())

    def save(self) -> SavedQuarantine:
        return self._saved

    def restore(self, saved: SavedQuarantine) -> None:
        self._saved, self.suspects, self.culprits = saved, saved.suspects, saved.culprits
        self._forget_old()
        if self.culprits:
            self._on_change()

    # For requests.

    def refusal_of(self, digest: str) -> Ending:
        culprit = self.culprits[digest]
        return QUARANTINED.saying(
            f"This request kills the worker. It first did so as request {culprit.request_id}, at "
            f"{moment(culprit.first_at)}, and is refused until {moment(culprit.at + self._lasts_s)}. "
            "Change the request, or ask the operator to release it."
        )

    def has_judged(self, worker: Worker) -> bool:
        return self._saved.judged >= worker.id

    def is_excused(self, worker_id: int) -> bool:
        return worker_id in self._saved.excused

    async def until_judged(self, worker: Worker) -> None:
        """For a request whose attempt has failed. It also returns once the worker proves to be alive."""

        async def wait() -> None:
            while not self.has_judged(worker) and await worker.is_lost(looks_twice=True):  # noqa: ASYNC110  # it probes
                await asyncio.sleep(_POLL_S)

        await within(_VERDICT_S, wait())

    # For the supervisor.

    def judge(self, worker: Worker, casualties: list[Casualty], *, deaths_needed: int) -> None:
        """Once for each worker that ends. There are no casualties if no request can be to blame."""
        saved = self._saved
        saved.judged = worker.id
        if casualties and self._lasts_s:
            if any(one.standing in ("on_trial", "unproven") for one in casualties):
                saved.excused = [*saved.excused, worker.id][-_MAX_EXCUSED:]
            tried = self._alone_on_trial(casualties)
            if tried:
                self.suspects[tried.digest].deaths_alone += 1
            if tried and self.suspects[tried.digest].deaths_alone >= deaths_needed:
                self._convict(tried)
            else:
                self._suspect(casualties, worker.id)
        self._on_change()

    def _alone_on_trial(self, casualties: list[Casualty]) -> Casualty | None:
        """None if any other request could have done it. A third crash is better than a wrong refusal."""
        tried = next((one for one in casualties if one.standing == "on_trial"), None)
        if tried is None or tried.digest not in self.suspects:
            return None

        def is_rival(other: Casualty) -> bool:
            if other.standing == "on_trial" or (other.in_dump == 2 and not tried.in_dump):
                return True
            if other.standing == "new":
                return other.sent_at > tried.sent_at - SETTLE_S
            suspect = self.suspects.get(other.digest)
            is_due = suspect and suspect.is_near_its_point(other.ended_at - other.sent_at)
            return bool(is_due) and tried.in_dump < 2

        others = (one for one in casualties if one.digest != tried.digest and one.ended_at >= tried.sent_at)
        return None if any(map(is_rival, others)) else tried

    def _suspect(self, casualties: list[Casualty], worker_id: int) -> None:
        found: dict[str, Suspect] = {}
        for one in sorted(casualties, key=lambda one: one.distance_s):
            if one.digest and one.digest not in found:
                suspect = self.suspects.pop(one.digest, None) or Suspect(one.request_id, time(), worker_id)
                suspect.crashes += 1
                suspect.events, suspect.had_s = one.events, one.ended_at - one.sent_at
                suspect.in_dump, suspect.distance_s = one.in_dump, one.distance_s
                found[one.digest] = suspect
        ranked = sorted(found, key=lambda digest: found[digest].likelihood)
        for place, digest in enumerate(ranked):
            found[digest].goes_alone = place >= len(ranked) - _TRIED_ALONE
            self.suspects[digest] = found[digest]
        for digest in list(self.suspects)[:-_MAX_SUSPECTS]:
            del self.suspects[digest]

    def _convict(self, tried: Casualty) -> None:
        suspect = self.suspects[tried.digest]
        self.culprits[tried.digest] = culprit = Culprit(
            suspect.request_id, suspect.at, tried.request_id, tried.client, time()
        )
        self._saved.convictions += 1
        for digest in list(self.culprits)[:-_MAX_CULPRITS]:
            del self.culprits[digest]
        for digest, other in list(self.suspects.items()):
            if other.worker_id >= suspect.worker_id:
                del self.suspects[digest]
        log.error("request_quarantined", **self._describe(culprit))

    # For an operator.

    def release(self, request_ids: set[str]) -> int:
        """Returns how many bodies they name, since clients choose their ids."""
        named = [
            digest
            for digest, culprit in self.culprits.items()
            if request_ids & {culprit.request_id, culprit.last_request_id}
        ]
        for digest in named:
            log.info("request_released", request_id=self.culprits.pop(digest).request_id)
        self._on_change()
        return len(named)

    def describe(self) -> list[JsonObject]:
        return [self._describe(culprit) for culprit in reversed(self.culprits.values())]

    def describe_request(self, exchange: Exchange) -> str | None:
        """For a request whose body is refused, also the first one, which ended before that was known."""
        first_id = exchange.quarantined_as or (exchange.outcome != "completed" and exchange.request_id)
        found = (one for one in self.culprits.values() if first_id in (one.request_id, one.last_request_id))
        return next((self._describe(culprit)["message"] for culprit in found), None)

    def _describe(self, culprit: Culprit) -> JsonObject:
        until = culprit.at + self._lasts_s
        whose = f" of {culprit.client}" if culprit.client else ""
        message = (
            f"Request {culprit.request_id}{whose} killed the worker at {moment(culprit.first_at)}, and again "
            f"when it was tried alone. Its body is refused until {moment(until)}."
        )
        return msgspec.structs.asdict(culprit) | {"until": until, "message": message}

    def sweep(self, now: float) -> None:
        if self.culprits or self.suspects:
            self._forget_old()

    def _forget_old(self) -> None:
        cutoff = time() - self._lasts_s
        for table in (self.suspects, self.culprits):
            for digest in [digest for digest, entry in table.items() if entry.at <= cutoff]:
                del table[digest]
