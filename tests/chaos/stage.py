"""Plays plans: the worker's part, the client's and the operator's."""

import asyncio
import contextlib
import time

from tests.support import wire
from tests.support.client import Response, fetch
from tests.support.waiting import until
from tests.worker.stalls import moving_series, rank_timeout

PAUSE_S = 1.2


class Stage:
    def __init__(self, tailrace):
        self.tailrace, self.worker = tailrace, tailrace.worker
        self.worker.script = self._answer
        self.plans, self.responses, self.calls = {}, {}, {}
        self._answered = set()
        self._outage_began = asyncio.Event()

    async def play(self, plans, outage):
        """The plans run together. The outage, if any, begins once its victims are at the worker."""
        self.plans |= {plan.request_id: plan for plan in plans}
        self._outage_began.clear()
        await until(self._is_ready, "tailrace to be ready")
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self._ask(plan)) for plan in plans]
            if outage:
                victims = [plan for plan in plans if plan.fault == outage]
                await until(lambda: all(map(self._is_settled, victims)), "the victims to reach the worker")
                async with getattr(self, f"_{outage}")(victims):
                    self._outage_began.set()
                    await asyncio.wait(clients)

    async def _answer(self, call):
        plan = self.plans[call.header("X-Request-Id")]
        self.calls[plan.request_id] = call
        await call.send_apart(plan.writes)
        self._answered.add(plan.request_id)
        if plan.worker_closes:
            hang_up(call, plan)

    async def _ask(self, plan):
        if plan.fault.startswith("during_"):
            await self._outage_began.wait()
        await asyncio.sleep(plan.delay_s)
        client = await self.tailrace.connect(receive_buffer=2**14)
        await self._send(client, plan)
        response = self.responses[plan.request_id] = Response(client, "POST")
        if plan.fault == "leave_at_the_end":
            await response.read_body(len(plan.good_answer))
        elif plan.fault in ("leave", "cancel"):
            await until(lambda: self._is_settled(plan), f"{plan} to reach the worker")
        elif plan.fault == "cancel_in_a_race":
            await until(lambda: plan.request_id in self.calls or self._is_logged(plan), f"{plan} to begin")
        elif plan.fault == "stall":
            await self.tailrace.request_line(request_id=plan.request_id)

        if plan.fault.startswith("cancel"):
            await self._operate(f"/requests/{plan.request_id}/cancel", allowed=(200, 404))
        if plan.fault.startswith("leave"):
            client.reset() if plan.by_reset else client.close()
        else:
            await response.read_to_end()
            client.close()
        await self.tailrace.request_line(request_id=plan.request_id)

    async def _send(self, client, plan):
        if plan.fault != "pause":
            await client.send(plan.request)
            return
        await client.send(plan.request[:-5])
        self._answered.add(plan.request_id)
        await self._outage_began.wait()
        await client.send(plan.request[-5:])

    @contextlib.asynccontextmanager
    async def _hang(self, _):
        async def never_answer(_):
            pass

        async with self._failing({"/health_generate": never_answer}):
            yield

    def _hung_rank(self, _):
        return self._failing({"/health_generate": rank_timeout(1), "/metrics": moving_series()})

    def _sickness(self, _):
        return self._failing({"/health": wire.response(status="500 Internal Server Error")})

    @contextlib.asynccontextmanager
    async def _failing(self, probes):
        async def is_noticed():
            return (await self.tailrace.admin("/workerz")).status == 503

        usual = self.worker.probes
        self.worker.probes = usual | probes
        await until(is_noticed, "/workerz to fail", timeout=20)
        yield
        self.worker.probes = usual

    @contextlib.asynccontextmanager
    async def _pause(self, _):
        """tailrace shares this loop, so it stands still too, for longer than an upload may."""
        time.sleep(PAUSE_S)
        yield

    @contextlib.asynccontextmanager
    async def _held_crash(self, victims):
        """The worker comes back while the clients still wait."""
        async with self._crash(victims):
            self._outage_began.set()
            await until(self._is_unready, "the crash to be noticed")
        yield

    @contextlib.asynccontextmanager
    async def _drain(self, _):
        await self._operate("/drain")
        yield
        await self._operate("/resume")

    @contextlib.asynccontextmanager
    async def _crash(self, victims):
        self.worker.stop_listening()
        for plan in victims:
            if call := self.calls.get(plan.request_id):
                hang_up(call, plan)
        yield
        await self.worker.listen()

    async def _operate(self, path, allowed=(200, 202)):
        response = await fetch(self.tailrace.admin_address, wire.post(path))
        assert response.status in allowed, response.body

    async def _is_ready(self):
        return (await self.tailrace.admin("/readyz")).status == 200

    async def _is_unready(self):
        return not await self._is_ready()

    def _is_settled(self, plan):
        return plan.request_id in self._answered or self._is_logged(plan)

    def _is_logged(self, plan):
        return bool(self.tailrace.log.find(event="request", request_id=plan.request_id))


def hang_up(call, plan):
    if not call.transport.is_closing():
        call.reset() if plan.by_reset else call.close()
