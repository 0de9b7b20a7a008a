"""Plays requests to the fake engine while it is lost in one way or another, with RECOVER on."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass

from tests.recovery.rig import COMPLETIONS, DYING_WORDS, USAGE, ask
from tests.support import wire
from tests.support.client import Response
from tests.support.engine import ERROR, Engine, json_response
from tests.support.streams import CHAT
from tests.support.waiting import until

PATIENCE_S = 20
SERVER_ERROR = json_response(ERROR, "500 Internal Server Error")
# More than a Unix socket takes, so that a client that does not read is felt.
PADDING = [wire.chunk(b": %b\n\n" % (b"x" * 8000))] * 40
OPTIONS = [{}, {}, USAGE, {"max_tokens": 12, **USAGE}, {"stop": [" END is"], "temperature": 0, **USAGE}]


@dataclass
class Plan:
    """An attempt is "whole", ends in a "cut" or an "error", or is a "victim" that waits for the outage."""

    request_id: str
    path: str
    fields: dict
    first: str
    second: str
    client: str
    seed: float

    @property
    def request(self):
        return ask(self.path, [("X-Request-Id", self.request_id)], **self.fields)

    @property
    def asked(self):
        return json.loads(self.request.partition(b"\r\n\r\n")[2])


def draw(rng, request_id, first):
    fields = rng.choice(OPTIONS) | {"stream": rng.random() < 0.75}
    if rng.random() < 0.05:
        fields["echo"] = True
    second = rng.choice(["whole"] * 6 + ["cut", "error"])
    client = rng.choice(["stays"] * 9 + ["slow", "slow", "leaves early", "leaves in outage", "leaves late"])
    return Plan(request_id, rng.choice([CHAT, COMPLETIONS]), fields, first, second, client, rng.random())


class Stage:
    """`engines` are ours, and then any at RECOVER_URL."""

    def __init__(self, tailrace, workers):
        self.tailrace, self.worker = tailrace, tailrace.worker
        self.engines = [Engine(worker) for worker in workers]
        for worker in workers:
            worker.script = self._serve
        self.engine = self.engines[0]
        self.plans, self.responses, self.attempts = {}, {}, Counter()
        self._victims, self._settled, self._last_words = [], set(), None
        self._is_between_chunks = False
        self._began, self._ended = asyncio.Event(), asyncio.Event()

    async def play(self, plans, outage, rng):
        """The outage begins once its victims are at the worker. The other requests come when they like."""
        self.plans |= {plan.request_id: plan for plan in plans}
        self._is_between_chunks = outage in ("death", "blip")
        self._began.clear()
        self._ended.clear()
        await self._until_status("/readyz", 200)
        async with asyncio.TaskGroup() as group:
            for plan in plans:
                group.create_task(self._ask(plan))
            victims = {plan.request_id for plan in plans if plan.first == "victim"}
            await until(lambda: victims <= self._settled, "the victims to reach the worker", PATIENCE_S)
            await asyncio.sleep(rng.random() * 0.02)
            self._began.set()
            await getattr(self, f"_{outage}")(rng)
            self._victims, self._last_words = [], None
            await self._until_status("/readyz", 200)
            self._ended.set()

    async def _serve(self, call):
        if call.target in ("/tokenize", "/detokenize"):
            await self.engine.serve(call)
            return
        plan = self.plans[call.header("X-Request-Id")]
        self.attempts[plan.request_id] += 1
        is_first = self.attempts[plan.request_id] == 1
        if is_first and self._last_words:
            self._last_words(call, has_begun=False)
        else:
            await self._answer(call, plan, plan.first if is_first else plan.second)
        self._settled.add(plan.request_id)

    async def _answer(self, call, plan, how):
        rng, streams = random.Random(f"{plan.seed}-{how}"), plan.fields["stream"]
        pieces = [self.engine.answer_to(call)]
        if streams:
            pieces = [wire.STREAM_HEAD, *map(wire.chunk, self.engine.events_for(call)), wire.LAST_CHUNK]
        if how != "whole":
            *pieces, last = pieces[: rng.randint(1, len(pieces))]
            if how == "cut" or (how == "victim" and not self._is_between_chunks):
                pieces.append(last[: rng.randrange(len(last))])
        if plan.client == "slow" and len(pieces) > 1:
            at = rng.randrange(1, len(pieces))
            pieces[at:at] = PADDING
        await call.send_apart(pieces)
        if how == "cut":
            rng.choice([call.close, call.transport.abort])()
        elif how == "error":
            say_error(call, has_begun=bool(pieces))
        elif how == "victim":
            self._victims.append((call, bool(pieces)))

    async def _ask(self, plan):
        rng = random.Random(plan.seed)
        if plan.first != "victim":
            if rng.random() < 0.5:
                await self._began.wait()
            await asyncio.sleep(rng.random() * 0.03)
        client = await self.tailrace.send(plan.request)
        if plan.client.startswith("leaves"):
            await until(lambda: self._has_arrived(plan), f"{plan} to arrive", PATIENCE_S)
            if plan.client != "leaves early":
                await (self._ended if plan.client == "leaves late" else self._began).wait()
            await asyncio.sleep(rng.random() * 0.1)
        else:
            await self._ended.wait()
            if plan.client != "slow":
                await self._until_logged(plan)
            self.responses[plan.request_id] = await Response(client, "POST").read_to_end()
        client.close()
        await self._until_logged(plan)

    def _has_arrived(self, plan):
        return plan.request_id in self._settled or self._lines_of(plan)

    def _lines_of(self, plan):
        return self.tailrace.log.find(event="request", request_id=plan.request_id)

    async def _until_logged(self, plan):
        await until(lambda: self._lines_of(plan), f"the log line of {plan}", PATIENCE_S)

    async def _until_status(self, path, status):
        async def has_it():
            return (await self.tailrace.admin(path)).status == status

        await until(has_it, f"{path} to answer {status}", PATIENCE_S)

    def _die(self, last_words):
        self.engine.die()
        self._last_words = last_words
        for call, has_begun in self._victims:
            last_words(call, has_begun=has_begun)

    async def _exit_and_return(self):
        self.worker.stop_listening()
        await self._until_status("/readyz", 503)
        self._last_words = None
        self.engine.come_back()
        await self.worker.listen()

    async def _death(self, rng):
        """As vLLM's engine: the server sends errors, and exits a moment later."""
        self._die(say_error)
        await asyncio.sleep(rng.random() * 0.1)
        await self._exit_and_return()

    async def _kill(self, _):
        self._die(lambda call, has_begun: call.transport.abort())
        await self._exit_and_return()

    async def _blip(self, rng):
        """It is back so soon that tailrace may or may not see that it was gone."""
        self._die(say_error)
        await asyncio.sleep(rng.random() * 0.1)
        self.engine.come_back()

    async def _hang(self, _):
        passes = self.worker.probes["/health_generate"]
        self._last_words = lambda call, has_begun: None
        self.worker.probes["/health_generate"] = json_response({"reason": "probe_timeout"}, "503 Unavailable")
        await self._until_status("/workerz", 503)
        self.worker.probes["/health_generate"] = passes

    async def _restart(self, _):
        starts = len(self.tailrace.log.find(event="worker_state", state="starting"))
        await self.tailrace.post("/restart")
        await self.tailrace.wait_log(starts + 1, event="worker_state", state="starting")


def say_error(call, *, has_begun):
    call.send(DYING_WORDS if has_begun else SERVER_ERROR)
