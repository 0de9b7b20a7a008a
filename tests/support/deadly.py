"""An engine that some requests kill, behind a managed process that then dies as vLLM's server does."""

import asyncio
import contextlib
import json
import re
import signal

import psutil

from tests.support import wire
from tests.support.dialects import RESPONSES
from tests.support.engine import ERROR, Engine, json_response
from tests.support.process import SERVE, driven, managed, until_gone
from tests.support.recovering import DYING_WORDS, ask
from tests.support.streams import CHAT
from tests.support.waiting import until, within

_MARKER = re.compile(r"(kill|hang) at (\d+)")
_SLOW = re.compile(r"kill after ([\d.]+) s, then ([\d.]+) s")
_ENGINE = "(EngineCore pid=41) ERROR 01-02 03:04:05 [core.py:900] "
DEAD = "(APIServer pid=40) vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
_FIRST_PAUSE, _STRIDE, _LAST_EVENTS = 6, 30, 6


def asking(request_id, text=None, path=CHAT, headers=(), **fields):
    """Its body is its own, unless `text` is given."""
    prompt = {"user": text or request_id}
    return ask(path, [("X-Request-Id", request_id), *headers], **prompt | fields)


class DeadlyEngine(Engine):
    """A request with "kill at N" or "hang at N" does that before its Nth event. A plain answer has none.

    With "kill after A s, then B s", it takes A seconds in the first worker and B in any other.
    One with "stay" in it pauses a little further on in each run, until `lets_finish` is set.
    """

    def __init__(self, worker, folder):
        super().__init__(worker)
        self.last_words = folder / "last-words"
        self.tailrace = None
        self.dumps, self.lets_finish = True, False
        self.kills_all = False
        self.deaths = 0
        self.is_dead = False
        self.hung_pid = None
        self.open = {}
        """Each call in hand, and whether it is past its first step."""
        self.most_at_once = 0
        worker.probes[CHAT] = worker.probes["/health_generate"] = self._answer_probe

    def managed(self, folder, **settings):
        script = f"{SERVE} --pass-to {self.worker.url.removeprefix('unix:')} --last-words {self.last_words}"
        return managed(folder, script, **{"DRAIN_TIMEOUT": 1, "HOLD_TIMEOUT": 60} | settings)

    @contextlib.asynccontextmanager
    async def served(self, folder, **settings):
        async with driven(self.managed(folder, **settings)) as self.tailrace:
            yield self.tailrace

    @property
    def pid(self):
        return self.tailrace.log.find(event="worker_launched")[-1]["pid"]

    @property
    def is_hung(self):
        return self.hung_pid is not None and self.hung_pid == self.pid

    async def _answer_probe(self, call):
        if self.kills_all and call.method == "POST":
            await self.crash()
        elif self.is_dead:
            call.send(json_response(ERROR, "500 Internal Server Error"))
        elif not self.is_hung:
            call.send(self.answer_to(call) if call.method == "POST" else wire.response())

    async def serve(self, call):
        if "tokenize" in call.target:
            await super().serve(call)
        elif self.is_dead:
            call.send(json_response(ERROR, "500 Internal Server Error"))
        else:
            self.generations.append(call)
            self.open[call] = False
            self.most_at_once = max(self.most_at_once, len(self.open))
            try:
                await self._generate(call, json.loads(call.body))
            finally:
                self.open.pop(call, None)

    async def _generate(self, call, asked):
        fate, at = found.groups() if (found := _MARKER.search(asked.get("user", ""))) else (None, None)
        fate, at = ("kill", 0) if self.kills_all else (fate, at and int(at))
        if found := _SLOW.search(asked.get("user", "")):
            self.open[call] = True
            await asyncio.sleep(float(found[2 if self.deaths else 1]))
            if call in self.open:
                await self.crash()
            return
        if asked.get("stream"):
            call.send(wire.response_head([wire.SSE, wire.CHUNKED, *self.headers_for(call)]))
            pieces = [*map(wire.chunk, self.events_for(call)), wire.LAST_CHUNK]
        else:
            pieces = [self.answer_to(call)]
        runs = len(self.runs[call.header("X-Request-Id")])
        pause = max(0, min(_FIRST_PAUSE + _STRIDE * (runs - 1), len(pieces) - _LAST_EVENTS))
        for number, piece in enumerate(pieces):
            if number == at:
                await asyncio.sleep(0.02)  # so that the events before it are relayed first
                self.hung_pid = self.pid if fate == "hang" else None
                if fate == "kill":
                    await self.crash()
            while self.is_hung or (
                number == pause and "stay" in asked.get("user", "") and not self.lets_finish
            ):
                if call.closed or call not in self.open:
                    return
                self.open[call] = True
                await asyncio.sleep(0.01)
            if call.closed or call not in self.open:
                return
            call.send(piece)
            self.open[call] = True

    async def crash(self, error="IndexError: index 191000 is out of bounds"):
        if self.is_dead:
            return
        calls, self.open, self.is_dead = self.open, {}, True
        self.deaths += 1
        self.die()
        ids = {is_running: [] for is_running in (False, True)}
        for call, is_running in calls.items():
            name = (
                f"resp_{id(call)}" if call.target == RESPONSES else f"chatcmpl-{call.header('X-Request-Id')}"
            )
            ids[is_running].append(f"{name}-9f3a7c21")
        new = ", ".join(f"NewRequestData(req_id={one},prompt_token_ids_len=9)" for one in ids[False])
        dump = (
            f"Dumping scheduler output for model execution: SchedulerOutput(scheduled_new_reqs=[{new}], "
            f"scheduled_cached_reqs=CachedRequestData(req_ids={ids[True]},num_output_tokens=[]))"
        )
        lines = [dump] * self.dumps + ["EngineCore encountered a fatal error.", error]
        await self.say([*(_ENGINE + line for line in lines), DEAD])
        for call in calls:
            is_stream = json.loads(call.body).get("stream")
            call.send(DYING_WORDS if is_stream else json_response(ERROR, "500 Internal Server Error"))
        await asyncio.sleep(0.05)  # vLLM's server outlives its engine
        await self.end_process(signal.SIGHUP)

    async def say(self, lines):
        def count():
            return len(self.tailrace.log.find(event="worker_output", line=lines[-1]))

        before = count()
        self.last_words.write_text("\n".join(lines))
        with contextlib.suppress(psutil.NoSuchProcess):  # the test is over
            psutil.Process(self.pid).send_signal(signal.SIGALRM)
            await within(2, lambda: count() > before)

    async def end_process(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):  # the test is over
            process = psutil.Process(self.pid)
            process.send_signal(number)
            await until_gone(process)
        self.is_dead = False
        self.come_back()

    async def until_in_hand(self, count):
        await until(lambda: len(self.open) >= count, "the requests to reach the engine", 20)
