"""Where the keeper starts: `tailrace serve` calls `keep`, and becomes it.

Its one loop starts relays: the first, one for each reload, and one for each that dies.
"""

import asyncio
import os
import signal
from collections import Counter, deque
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from time import monotonic
from typing import NoReturn

from proxy.keeper.child import Child
from proxy.keeper.program import (
    MAX_OLD_RELAYS,
    NOT_UP,
    RELOAD_RESULTS,
    Exit,
    Program,
    changed_variables,
    for_relay,
)
from proxy.keeper.relay import RelayProcess, Spawn, spawn_process
from proxy.keeper.relays import Relays
from proxy.keeper.reloads import serve_reloads
from proxy.keeper.starter import Starter
from proxy.keeper.systemd import Notifier
from proxy.runtime.channel import Message
from proxy.runtime.process import allow_all_descriptors, on_stop_signals
from proxy.runtime.tasks import Changes, first, within
from proxy.runtime.values import PREFIX

_TICK_S = 0.1
_FREEZE_S, _MIN_FREEZE_S = 10, 2
_HEALTHY_SPELL_S = 10
_MAX_FAILURES = 5
_RETRY_S = 0.25
_IDLE_RELAY_S = 7  # a little more than an old relay leaves an idle connection open
_LEAVING_S = 15
_STOPPING = Exit(NOT_UP, "tailrace is stopping.")


class Keeper:
    def __init__(self, program: Program, spawn: Spawn = spawn_process) -> None:
        self._program = program
        """That of the last relay which came up."""
        self._words = program.worker_command
        self._spawn = spawn
        self._changes = Changes()
        self._reloads: deque[tuple[Message, asyncio.Future[Message]]] = deque()
        self._counts = Counter[str]()
        self._signals = self._failures = 0

    def request_stop(self) -> None:
        """The first call drains; a second skips the waits."""
        self._signals += 1
        self._changes.announce()

    async def run(self) -> Exit:
        with ExitStack() as stack:
            self._notifier = stack.enter_context(closing(Notifier()))
            stack.callback(os.close, shared_file := os.memfd_create("tailrace-shared"))
            async with asyncio.TaskGroup() as tasks:
                self._relays = Relays(self._spawn, tasks, self._changes, shared_file)
                self._starter = Starter(self._relays, stack, self._changes, self._news)
                end = await first(self._keep(), self._keep_time(), self._tend())
            self._notifier.say(end.message or "Stopped.")
            return end

    async def _keep(self) -> Exit:
        try:
            return await self._start_first() or await self._keep_a_leader()
        finally:
            await self._close()

    async def _start_first(self) -> Exit | None:
        failure = await self._starter.bring_up(self._program, lambda: _STOPPING if self._signals else None)
        if failure is _STOPPING:
            return Exit(0)
        if failure and failure.status == NOT_UP:
            # Not 1, which tells systemd that the worker cannot start and a restart is pointless.
            return replace(failure, status=os.EX_SOFTWARE)
        return failure

    async def _keep_a_leader(self) -> Exit:
        while True:
            await self._changes.until(
                lambda: self._leader_is_over() or self._reloads or self._wants_renewal()
            )
            if (leader := self._relays.leader) and leader.exit:
                return leader.exit
            if self._leader_is_over():
                if end := await self._replace(leader):
                    return end
            elif self._reloads:
                request, answer = self._reloads.popleft()
                if not answer.done():
                    result = await self._reload(request)
                    if not answer.done():
                        answer.set_result(result)
            else:
                assert leader
                leader.wants_renewal = False
                await self._reload({})

    def _wants_renewal(self) -> bool:
        """The leader was sent SIGTERM. If that went to every process of the service, we have it too."""
        return bool(self._relays.leader and self._relays.leader.wants_renewal and not self._signals)

    def _leader_is_over(self) -> bool:
        leader = self._relays.leader
        return leader is None or leader.exit is not None or leader.gone.is_set()

    async def _replace(self, lost: RelayProcess | None) -> Exit | None:
        self._relays.leader = None
        self._failures = 0 if lost and lost.served_s() >= _HEALTHY_SPELL_S else self._failures
        cause = f"The relay {lost.fate if lost else 'was lost in a reload'}."
        while True:
            self._failures += 1
            if self._failures >= _MAX_FAILURES:
                return Exit(os.EX_SOFTWARE, f"{cause} That is {self._failures} failures in a row.")
            self._counts["relay_restarts"] += 1
            self._relays.note("error", "relay_restarted", pid=lost and lost.pid, message=cause)
            # Even a service that is stopping needs one, to stop the worker.
            if not (failure := await self._starter.bring_up(self._program, lambda: None)):
                return None
            cause, lost, self._relays.leader = failure.message or "", None, None
            await asyncio.sleep(_RETRY_S)

    async def _reload(self, request: Message) -> Message:
        relays, before = self._relays, self._program
        versions = [relays.leader and relays.leader.hello["version"]]
        after, led = self._changed_by(request), relays.leader
        failure = await self._lack_of_room() or await self._starter.bring_up(after, self._obstacle_to_reload)
        if failure is _STOPPING and not request:
            return {}  # the relay only got its SIGTERM before we got ours
        status = failure.status if failure else 0
        self._counts[RELOAD_RESULTS[status]] += 1
        relays.tell_leader("counts", counts=self._counts)
        if failure or not (leader := relays.leader):
            relays.note("warning", "reload_failed", message=failure and failure.message)
            return {"status": status, "message": failure and failure.message, "intact": relays.leader is led}
        self._program, self._failures = after, 0
        changed = changed_variables(before.environ, after.environ)
        relays.note("info", "reloaded", pid=leader.pid, version=leader.hello["version"], changed=changed)
        return {
            "status": 0,
            "pid": leader.pid,
            "remarks": leader.remarks,
            "versions": [*versions, leader.hello["version"]],
            "programs": [asdict(before), asdict(after)],
        }

    def _changed_by(self, request: Message) -> Program:
        running, changes, environ = self._program, request.get("changes", {}), request.get("environ")
        # The words after `serve --` outrank the variable, except while a reload has named a command.
        words = self._words if environ else running.worker_command
        if (command := changes.get(f"{PREFIX}WORKER_COMMAND")) is not None:
            words = [] if command.strip() else self._words
        relay_command = request.get("relay_command") or running.relay_command
        return Program(relay_command, for_relay(environ or running.environ) | changes, words)

    async def _lack_of_room(self) -> Exit | None:
        old = self._relays.old
        if not all(relay.beat.get("open") for relay in old):
            await within(
                _IDLE_RELAY_S,
                self._changes.until(lambda: len(old) < MAX_OLD_RELAYS or self._leader_is_over()),
            )
        if len(old) < MAX_OLD_RELAYS:
            return None
        return Exit(
            NOT_UP,
            f"{len(old)} old relays are still finishing their requests, and that is the limit. "
            "Wait for the oldest requests in /status, or cancel them. An open gRPC stream holds a relay too.",
        )

    def _obstacle_to_reload(self) -> Exit | None:
        leader = self._relays.leader
        if self._signals or (leader and leader.exit):
            return _STOPPING
        if self._leader_is_over():
            return Exit(NOT_UP, "The running relay died during the reload, and is being replaced. Try again.")
        return None

    def _news(self) -> Message:
        return {"signals": self._signals, "counts": self._counts}

    async def _tend(self) -> NoReturn:
        """Takes reloads and watches /dev/shm, once the first relay has said where."""
        await self._changes.until(lambda: self._starter.processes)
        listeners, processes = self._starter.listeners, self._starter.processes
        assert listeners
        assert processes
        reloads = serve_reloads(listeners.reloads, listeners.ports.admin, self._ask_for_reload)
        await (first(reloads, processes.watch_shared_memory()) if processes.tree else reloads)

    async def _ask_for_reload(self, request: Message) -> Message:
        self._reloads.append((request, answer := asyncio.get_running_loop().create_future()))
        self._changes.announce()
        result: Message = await answer
        return result

    async def _keep_time(self) -> NoReturn:
        """Silence is counted in our own ticks, so a pause of the whole service is no relay's freeze."""
        freeze_s = max(_MIN_FREEZE_S, min(_FREEZE_S, self._notifier.watchdog_s / 2))
        relays, passed_on, was_ready = self._relays, 0, False

        def is_ready() -> bool:
            return bool(relays.leader and relays.leader.beat.get("ready"))

        def has_news() -> bool:
            return self._signals > passed_on or is_ready() != was_ready

        while True:
            status = relays.leader.beat.get("status") if relays.leader else None
            was_ready = is_ready()
            self._notifier.update(
                monotonic(), status or "Starting a relay.", ready=was_ready, stopping=bool(self._signals)
            )
            if self._signals > passed_on:
                relays.tell_leader("stop", signals=(passed_on := self._signals))
            if await within(_TICK_S, self._changes.until(has_news)):
                continue
            for relay in relays.all:
                relay.silent_s += _TICK_S if relay.serving_since else 0
                if relay.silent_s > (_LEAVING_S if relay.exit else freeze_s):
                    relay.kill(f"was frozen for {freeze_s:g} s, and was killed")

    async def _close(self) -> None:
        relays, starter = self._relays, self._starter
        stopped_worker = bool(relays.leader and relays.leader.exit)
        if starter.listeners:
            starter.listeners.close_ports()
        for _, answer in self._reloads:
            if not answer.done():
                answer.set_result(asdict(_STOPPING))
        for relay in relays.all:
            relay.channel.send("leave")
        if not await within(_LEAVING_S, self._changes.until(lambda: not relays.all)):
            for relay in relays.all:
                relay.kill("did not exit")
        if starter.processes:
            await starter.processes.close(None if stopped_worker else starter.stop_timeout_s)


def keep(program: Program) -> Exit:
    """Runs tailrace with this process as its keeper."""
    allow_all_descriptors()

    async def main() -> Exit:
        keeper = Keeper(program)
        on_stop_signals(keeper.request_stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, Child.reap_all)
        return await keeper.run()

    try:
        return asyncio.run(main())
    except Exception as error:  # noqa: BLE001  # Python's own status of 1 would mean a worker that cannot start
        return Exit(os.EX_SOFTWARE, f"The keeper failed: {error!r}")
