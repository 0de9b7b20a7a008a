"""Plays plans: the worker's part, the client's and the operator's."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict

from tests.chaos.clients import GrpcClient, HttpClient
from tests.support import wire
from tests.support.engine import Engine
from tests.support.waiting import until
from tests.worker.stalls import moving_series, rank_timeout, silent

PAUSE_S = 1.2
PATIENCE_S = 30


class Stage:
    """`spare` is the worker at RECOVER_URL. Outages befall only tailrace's own."""

    def __init__(self, tailrace, spare=None):
        self.tailrace, self.worker = tailrace, tailrace.worker
        self.engine = Engine(self.worker)
        for worker in filter(None, (self.worker, spare)):
            worker.script = self._answer
        self.plans, self.responses, self.calls = {}, {}, defaultdict(list)
        self._settled, self._logged, self._lines_read = set(), set(), 0
        self._last_words = None
        """What a dying worker does with each new request."""
        self._outage_began, self._outage_ended = asyncio.Event(), asyncio.Event()

    async def play(self, plans, outage, *, is_brief=False):
        """The plans run together. The outage, if any, begins once its victims are at the worker.

        It lasts until the clients are done, or if it is brief, until tailrace has noticed it.
        """
        self.plans |= {plan.request_id: plan for plan in plans}
        self._outage_began.clear()
        self._outage_ended.clear()
        await self._until_status("/readyz", 200)
        async with asyncio.TaskGroup() as group:
            clients = [(plan, group.create_task(self._ask(plan))) for plan in plans]
            if outage:
                victims = [plan for plan in plans if plan.fault == outage]
                for plan in victims:
                    await self._until_settled(plan)
                async with getattr(self, f"_{outage}")(victims):
                    self._outage_began.set()
                    if not is_brief:
                        await asyncio.wait([task for plan, task in clients if not plan.outlasts_outage])
                await self._until_status("/readyz", 200)
            self._outage_began.set()
            self._outage_ended.set()

    async def finish(self):
        """Stops tailrace. Returns its last metrics, and the one log line that each plan must have."""
        tailrace = self.tailrace
        await tailrace.wait_idle()
        samples = await tailrace.samples()
        # The log keeps its order, so no second verdict is still on its way behind this line.
        tailrace.request_stop()
        await tailrace.wait_log(event="worker_state", state="stopped")
        await tailrace.task
        lines = tailrace.log.find(event="request")
        assert sorted(line["request_id"] for line in lines) == sorted(self.plans)
        logged = Counter((line["outcome"], line["reason"] or "", self._route_of(line)) for line in lines)
        assert sums(samples, "tailrace_requests_total", "outcome", "reason", "route") == logged
        return samples, lines

    # The worker's part.

    async def _answer(self, call):
        if call.target in ("/tokenize", "/detokenize"):
            await self.engine.serve(call)
            return
        plan = self.plans[call.header("X-Request-Id")]
        calls = self.calls[plan.request_id]
        calls.append(call)
        if self._last_words and len(calls) == 1 and call in self.worker.calls:
            self._last_words(call, plan)
        else:
            plan.prepare(self.engine, call, is_first=len(calls) == 1)
            worker_closes = plan.worker_closes
            await call.send_apart(plan.writes)
            if worker_closes:
                hang_up(call, plan)
        self._settled.add(plan.request_id)

    # The client's part, and the operator's for one request.

    async def _ask(self, plan):
        if plan.comes_late:
            await self._outage_began.wait()
        await asyncio.sleep(plan.delay_s)
        client = (GrpcClient if plan.protocol == "grpc" else HttpClient)(self.tailrace, plan)
        await client.begin()
        if plan.fault == "pause":
            self._settled.add(plan.request_id)
            await self._outage_began.wait()
            await client.finish_upload()
        elif plan.fault == "leave_at_the_end":
            await client.read_last_event()
        elif plan.fault in ("leave", "cancel") or plan.leaves:
            await self._until_settled(plan)
        elif plan.fault == "cancel_in_a_race":
            await until(lambda: self.calls[plan.request_id] or self._is_logged(plan), f"{plan} to begin")
        elif plan.fault == "stall":
            await self._until_logged(plan)

        if plan.fault.startswith("cancel"):
            await self._cancel(plan)
        if plan.leaves or plan.outlasts_outage:
            await (self._outage_ended if plan.outlasts_outage else self._outage_began).wait()
            await asyncio.sleep(plan.delay_s)
        if plan.leaves or plan.fault.startswith("leave"):
            client.leave()
        else:
            try:
                await asyncio.wait_for(client.read_to_end(), PATIENCE_S)
            except TimeoutError:
                raise AssertionError(f"the answer never ended: {plan}") from None
        self.responses[plan.request_id] = client.response
        await self._until_logged(plan)

    async def _cancel(self, plan):
        await self._operate(f"/requests/{plan.request_id}/cancel", allowed=(200, 404))

    # The outages.

    def _hang(self, _):
        return self._failing({"/health_generate": silent})

    def _hung_rank(self, _):
        return self._failing({"/health_generate": rank_timeout(1), "/metrics": moving_series()})

    def _sickness(self, _):
        return self._failing({"/health": wire.response(status="500 Internal Server Error")})

    @contextlib.asynccontextmanager
    async def _failing(self, probes):
        usual = self.worker.probes
        self.worker.probes = usual | probes
        await self._until_status("/workerz", 503)
        yield
        self.worker.probes = usual

    @contextlib.asynccontextmanager
    async def _crash(self, victims):
        self._die(victims, hang_up)
        async with self._gone():
            yield

    @contextlib.asynccontextmanager
    async def _death(self, victims):
        """As vLLM's engine: the server sends errors, and exits a moment later."""
        self._die(victims, say_last_words)
        await asyncio.sleep(3 * victims[0].delay_s)
        async with self._gone():
            yield

    @contextlib.asynccontextmanager
    async def _blip(self, victims):
        """It is back so soon that tailrace may or may not see that it was gone."""
        self._die(victims, say_last_words)
        await asyncio.sleep(3 * victims[0].delay_s)
        self._come_back()
        yield

    def _die(self, victims, last_words):
        self.engine.die()
        self._last_words = last_words
        for plan in victims:
            for call in self.calls[plan.request_id][:1]:
                last_words(call, plan)
        self._outage_began.set()

    @contextlib.asynccontextmanager
    async def _gone(self):
        self.worker.stop_listening()
        await self._until_status("/readyz", 503)
        yield
        self._come_back()
        await self.worker.listen()

    def _come_back(self):
        self._last_words = None
        self.engine.come_back()

    @contextlib.asynccontextmanager
    async def _restart(self, _):
        starts = len(self.tailrace.log.find(event="worker_state", state="starting"))
        await self._operate("/restart")
        self._outage_began.set()
        await self.tailrace.wait_log(starts + 1, event="worker_state", state="starting")
        yield

    @contextlib.asynccontextmanager
    async def _drain(self, _):
        await self._operate("/drain")
        yield
        await self._operate("/resume")

    @contextlib.asynccontextmanager
    async def _crowding(self, victims):
        """The victims keep every slot until all the others have been turned away."""
        self._outage_began.set()
        for plan in self.plans.values():
            if plan.comes_late:
                await self._until_logged(plan)
        for plan in victims:
            await self._cancel(plan)
        yield

    @contextlib.asynccontextmanager
    async def _pause(self, _):
        """tailrace shares this loop, so it stands still too, for longer than an upload may."""
        time.sleep(PAUSE_S)
        yield

    # Small steps.

    async def _operate(self, path, allowed=(200, 202)):
        response = await self.tailrace.post(path)
        assert response.status in allowed, response.body

    def _route_of(self, line):
        return "other" if line["reason"] == "route" else self.plans[line["request_id"]].path

    async def _until_status(self, path, status):
        async def has_it():
            return (await self.tailrace.admin(path)).status == status

        await until(has_it, f"{path} to answer {status}", PATIENCE_S)

    async def _until_settled(self, plan):
        def is_settled():
            return plan.request_id in self._settled or self._is_logged(plan)

        await until(is_settled, lambda: f"{plan} to reach the worker", PATIENCE_S)

    async def _until_logged(self, plan):
        await until(lambda: self._is_logged(plan), lambda: f"the log line of {plan}", PATIENCE_S)

    def _is_logged(self, plan):
        """Every client asks this all the time, so each line is read only once."""
        lines = self.tailrace.log.lines[self._lines_read :]
        self._lines_read += len(lines)
        self._logged.update(line["request_id"] for line in lines if line["event"] == "request")
        return plan.request_id in self._logged


def hang_up(call, plan):
    if not call.transport.is_closing():
        call.reset() if plan.by_reset else call.close()


def say_last_words(call, plan):
    call.send(plan.last_words)


def sums(samples, name, *labels):
    """Of the series of one metric, by the values of these labels."""
    found = Counter()
    for sample in samples:
        if sample.name == name:
            found[tuple(sample.labels[label] for label in labels)] += sample.value
    return found
