"""Tells a dying worker from one that has only failed a request. Both send the same error."""

import asyncio
from time import monotonic

from proxy.gate.admission import Admission
from proxy.worker.evidence import Evidence
from proxy.worker.probes import Miss, Probes, Reply, is_healthy

_PROBE_TIMEOUT_S = 2
_MIN_PERIOD_S = 0.05
SECOND_LOOK_S = 0.5


class Witness:
    """It asks the health route itself: the supervisor gives a failing worker seconds before it decides."""

    def __init__(self, probes: Probes, admission: Admission, evidence: Evidence) -> None:
        self._probes = probes
        self._admission = admission
        self._evidence = evidence
        self._turn = asyncio.Lock()
        self._asked_at = float("-inf")
        self._reply: Reply | Miss = Miss.UNKNOWN

    async def is_lost(self, sent_at: float, *, looks_twice: bool) -> bool:
        """Of the worker that had a request then. A silent one is waited for, so the caller bounds this."""
        began_at = monotonic()
        while self._admission.worker_lost_at < sent_at:
            reply = await self._look()
            is_busy = reply is Miss.SILENT and self._evidence.output_at > began_at
            if is_healthy(reply) or is_busy or reply is Miss.UNKNOWN:
                if not looks_twice:
                    return self._admission.worker_lost_at >= sent_at
                looks_twice = False
                await asyncio.sleep(SECOND_LOOK_S)
            elif reply is not Miss.SILENT:
                break
        return True

    async def is_healthy(self) -> bool:
        return is_healthy(await self._look())

    async def _look(self) -> Reply | Miss:
        """However many requests ask, they share the next probe."""
        wanted_at = monotonic()
        async with self._turn:
            if self._asked_at < wanted_at:
                await asyncio.sleep(max(0, self._asked_at + _MIN_PERIOD_S - monotonic()))
                asked_at = monotonic()
                self._reply = await self._probes.health(_PROBE_TIMEOUT_S)
                self._asked_at = asked_at
            return self._reply
