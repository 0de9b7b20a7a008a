"""Seeded reloads and kills, with the keeper's real links, while claims and answers are under way."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress

import pytest

from proxy.exchange import EndedError
from proxy.gate.admission import Admission
from proxy.handover.one_queue import OldClaims, OwnClaims
from proxy.handover.saved_state import SavedState
from proxy.keeper.program import MAX_OLD_RELAYS
from proxy.keeper.relays import Relays
from proxy.runtime.channel import Channel
from proxy.runtime.tasks import Changes
from proxy.settings import load_settings
from tests.support.waiting import until

SLOTS, CAP = 4, 2
SETTINGS = load_settings(
    {
        "TAILRACE_MAX_INFLIGHT": str(SLOTS),
        "TAILRACE_MAX_QUEUE": "9",
        "TAILRACE_CLIENTS": f"a:priority=1 *:max_inflight={CAP}",
    }
)
PIDS = itertools.count(1)


class QueueOfRelay:
    """A relay's admission and its link, as the keeper's `Process`."""

    def __init__(self, link):
        self.pid, self.requests = next(PIDS), {}
        self.channel, self.admission = Channel(link.dup()), Admission(SETTINGS)
        old = OldClaims(self.channel, self.admission, SavedState(self.channel), lambda: None)
        own = OwnClaims(self.channel, self.admission)
        self.channel.handlers |= {
            "lead": lambda _: self.admission.set_ready(True) or [],
            "retire": lambda _: own.begin(old.end()) or {"state": None, "report": None},
            # There are no reports here, and a busy machine must not pass for a frozen relay.
            "note": lambda _: [old.hear_from(pid) for pid in range(self.pid)],
        }
        self.reading = asyncio.create_task(self.channel.run(), name="link")
        self.reading.add_done_callback(lambda _: self.channel.close())

    async def exited(self):
        await asyncio.wait([self.reading])
        return 0

    def signal(self, number):
        """Its requests leave the worker, and it says no more."""
        self.channel.hang_up()
        self.admission.set_ready(False)
        for task in self.requests:
            task.cancel()
        self.requests.clear()


class Scene:
    def __init__(self, seed, tasks):
        self.chance, self.tasks = random.Random(seed), tasks
        self.processes, self.excesses = {}, []
        self.relays = Relays(self.spawn, tasks, Changes(), shared_file=-1)

    def spawn(self, _, link):
        process = QueueOfRelay(link)
        self.processes[process.pid] = process
        return process

    def at_worker(self):
        return {task: name for one in self.processes.values() for task, name in one.requests.items() if name}

    async def serve(self, process, caller, is_second_attempt):
        admission = process.admission
        with suppress(EndedError):
            if is_second_attempt:
                await admission.enter_ahead(caller)
            elif not admission.enter_at_once(caller, needs_slot=True):
                await admission.enter_queue(caller)
            try:
                process.requests[asyncio.current_task()] = caller
                counts = Counter(self.at_worker().values())
                if counts.total() > SLOTS or (caller != "a" and counts[caller] > CAP):
                    self.excesses.append(counts)
                await asyncio.Event().wait()
            finally:
                process.requests[asyncio.current_task()] = None
                admission.release(caller)

    def begin_request(self, process):
        request = self.serve(process, self.chance.choice("abc"), self.chance.random() < 0.1)
        process.requests[task := self.tasks.create_task(request, name="request")] = None
        task.add_done_callback(lambda _: process.requests.pop(task, None))

    async def send_requests(self):
        chance = self.chance
        while True:
            serving = [self.processes[relay.pid] for relay in self.relays.all if not relay.fate]
            open_requests = [task for process in serving for task in process.requests]
            if serving and chance.random() < 0.55:
                self.begin_request(chance.choice(serving))
            elif open_requests:
                chance.choice(open_requests + list(self.at_worker()) * 5).cancel()
            for _ in range(chance.randint(1, 3)):
                await asyncio.sleep(0)

    async def change_leader(self):
        chance, relays = self.chance, self.relays
        if relays.old and (len(relays.old) == MAX_OLD_RELAYS or chance.random() < 0.2):
            chance.choice(relays.old).kill("was killed")
        if relays.leader and chance.random() < 0.3:
            relays.leader.kill("was killed")
            relays.leader = None
        await relays.hand_over(relays.start(None), {})
        for _ in range(chance.randrange(100)):
            await asyncio.sleep(0)

    def all_are_served(self):
        self.relays.note("info", "tick")
        for task in self.at_worker():
            task.cancel()
        return not any(process.requests for process in self.processes.values())


@pytest.mark.parametrize("seed", range(20))
async def test_no_slot_is_given_twice_or_lost_and_no_waiter_is_forgotten(seed):
    async with asyncio.TaskGroup() as tasks:
        scene = Scene(seed, tasks)
        load = tasks.create_task(scene.send_requests(), name="load")
        for _ in range(25):
            await scene.change_leader()
        load.cancel()
        await until(scene.all_are_served, "every waiter to be served")
        slots = scene.processes[scene.relays.leader.pid].admission.slots
        await until(lambda: not (slots.inflight or slots.queued), "every slot to come back")
        for relay in scene.relays.all:
            relay.kill("is done")
    assert not scene.excesses
