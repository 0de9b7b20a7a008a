"""Watches the worker's health route, and keeps its list of models fresh."""

import asyncio
from time import monotonic

from proxy.runtime.tasks import within
from proxy.settings import Settings
from proxy.worker.evidence import Traffic
from proxy.worker.kinds import Runner
from proxy.worker.lifecycle import Failure, Lifecycle
from proxy.worker.probes import Miss, Reply, describe, is_healthy, says_absent, says_loading
from proxy.worker.suspicion import Streak, Suspicion
from proxy.worker.table import Worker

_PERIOD_S = 1
_MIN_PERIOD_S = 0.1
_MAX_TIMEOUT_S = 10
_ERROR_PATIENCE_S = 10
_FAILURES = 3
_MODELS_PERIOD_S = 30


class HealthWatch:
    """Probes the health route, first until the worker answers and then until it fails."""

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        worker: Worker,
        life: Lifecycle,
        traffic: Traffic,
        models: set[str],
    ) -> None:
        self._runner = runner
        self._worker = worker
        self._start_s = settings.start_timeout_s
        self._stall_s = settings.worker_stall_timeout_s
        self._timeout_s = min(_MAX_TIMEOUT_S, self._stall_s / 2)
        self._error_patience_s = min(_ERROR_PATIENCE_S, self._stall_s)
        self._probes = worker.probes
        self._life = life
        self._traffic = traffic
        self._models = models
        self._models_are_inherited = True

    async def until_healthy(self) -> Failure | None:
        wait_s = 0.02
        heard_at = judged_at = monotonic()
        patience_s = self._runner.start_silence_timeout_s
        while not is_healthy(reply := await self._probes.health(min(_MAX_TIMEOUT_S, self._start_s))):
            heard_at = heard_at if reply is Miss.SILENT else monotonic()
            if patience_s is not None and monotonic() - heard_at > patience_s:
                return Failure("hung", f"The worker has given no answer for {monotonic() - heard_at:.1f} s.")
            if patience_s is None or isinstance(reply, Miss):
                judged_at = monotonic()
            elif monotonic() - judged_at > self._error_patience_s:
                # Nothing else will give up on a start that is not ours.
                if await self._is_broken_at_start(reply):
                    return Failure(
                        "unhealthy", f"The worker {describe(reply)} at its health route.", stuck=True
                    )
                judged_at = monotonic()
            await asyncio.sleep(wait_s)
            wait_s = min(wait_s * 1.5, 0.25)
        return None

    async def read_models(self) -> None:
        self._models_are_inherited = False
        if isinstance(listed := await self._worker.models_for(None), list):
            self._probes.model = listed[0]
            self._models.clear()
            self._models.update(listed)

    async def until_failed(self, held: Suspicion) -> Failure:
        # A relay that takes over a ready worker has no list of its own yet.
        models_read_at = float("-inf") if self._models_are_inherited else monotonic()
        while True:
            await self._rest()
            asked_at = monotonic()
            reply = await self._probes.health(self._timeout_s)
            # A busy worker may be slow to answer, and what it generates says more than that does.
            busy = reply is Miss.SILENT and self._worker.evidence.output_at > asked_at - self._timeout_s
            if is_healthy(reply) or busy or reply is Miss.UNKNOWN:
                held.failing, held.erring = Streak(), Streak()
                self._life.trust("health", "The health probe no longer fails.")
                self._traffic.on_healthy(asked_at)
            else:
                held.failing.add(describe(reply), asked_at)
                if reply is Miss.SILENT:
                    held.erring = Streak()
                else:
                    held.erring.add(describe(reply), asked_at)
                if failure := await self._judge(reply, held):
                    return failure
            if not held.failing.count and asked_at - models_read_at > _MODELS_PERIOD_S:
                models_read_at = asked_at
                await self.read_models()

    async def _judge(self, reply: Reply | Miss, held: Suspicion) -> Failure | None:
        if self._runner.refusal_means_exit and reply is Miss.REFUSED:
            return Failure("exit", "The worker refuses connections.")
        evidence = f"The worker {describe(reply)} at its health route"
        for streak, patience_s in (held.erring, self._error_patience_s), (held.failing, self._stall_s):
            if streak.count >= _FAILURES and (failing_s := monotonic() - streak.since) >= patience_s:
                how = "" if len(streak.ways) == 1 else "failed there in one way or another "
                evidence += f", and has {how}for {failing_s:.1f} s."
                if reply is Miss.SILENT:
                    return Failure("hung", evidence)
                return Failure("unhealthy", evidence, stuck=await self._is_stuck(reply))
        self._life.doubt("health", f"{evidence}.")
        return None

    async def _is_stuck(self, reply: Reply | Miss) -> bool:
        """A 503 can also mean that the worker is loading, or is draining and still finishes its streams."""
        if isinstance(reply, Miss) or says_absent(reply) or says_loading(reply):
            return False
        if reply.status != 503:
            return True
        canary = await self._probes.canary(self._timeout_s)
        is_quiet = monotonic() - self._worker.evidence.output_at > self._error_patience_s
        return canary.gave_cause or (canary.result in ("failed", "unclear") and is_quiet)

    async def _is_broken_at_start(self, reply: Reply | Miss) -> bool:
        """Many workers answer a bare 503 while they load, so here it takes a 500 or the engine's own word."""
        if isinstance(reply, Miss) or reply.status != 503:
            return isinstance(reply, Reply) and reply.status == 500
        canary = await self._probes.health_generate(self._timeout_s)
        return bool(canary and canary.gave_cause)

    async def _rest(self) -> None:
        period_s = min(_PERIOD_S, self._stall_s / 4)
        # However many requests fail, they cannot turn into a flood of probes.
        await asyncio.sleep(min(_MIN_PERIOD_S, period_s))
        trouble = self._worker.evidence.trouble
        await within(period_s - _MIN_PERIOD_S, trouble.wait())
        trouble.clear()
