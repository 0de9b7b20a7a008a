"""Seeded runs of the real admission against a plain model that looks at every request each time."""

import asyncio
import random
from collections import Counter

import pytest

from proxy.exchange import EndedError
from proxy.gate.admission import Admission
from proxy.settings import load_settings

NAMES = "abcdef"


def random_terms(chance):
    entries = []
    for name in chance.sample([*NAMES[:4], "*"], chance.randint(1, 5)):
        cap = chance.choice(["", ",max_inflight=1", ",max_inflight=3"])
        entries.append(f"{name}:priority={chance.randint(-1, 1)}{cap}")
    return " ".join(entries)


class Model:
    def __init__(self, settings):
        self.callers, self.slots, self.places = settings.clients, settings.max_inflight, settings.max_queue
        self.running, self.waiting, self.refused = [], [], []

    def priority(self, request):
        return self.callers.terms_of(request[1]).priority or 0

    def count(self, request, among):
        return sum(other[1] == request[1] for other in among)

    def may_go(self, request):
        cap = self.callers.terms_of(request[1]).max_inflight
        return len(self.running) < self.slots and self.count(request, self.running) < (cap or self.slots)

    def admit(self):
        while able := list(filter(self.may_go, self.waiting)):
            shared = min(able, key=lambda each: (self.priority(each), self.count(each, self.running), each))
            self.running.append(shared if self.callers else able[0])
            self.waiting.remove(self.running[-1])

    def come(self, request):
        self.waiting.append(request)
        self.admit()
        if len(self.waiting) > self.places:
            everyone = self.running + self.waiting
            worst = max(
                self.waiting, key=lambda each: (self.priority(each), self.count(each, everyone), each)
            )
            self.refused.append(worst if self.callers else request)
            self.waiting.remove(self.refused[-1])

    def leave(self, request):
        (self.running if request in self.running else self.waiting).remove(request)
        self.admit()


@pytest.mark.parametrize("seed", range(40))
async def test_slots_caps_order_and_shedding_are_the_models(seed):
    chance = random.Random(seed)
    environ = {
        "TAILRACE_MAX_INFLIGHT": str(chance.randint(1, 6)),
        "TAILRACE_MAX_QUEUE": str(chance.randint(0, 9)),
    }
    settings = load_settings(environ | {"TAILRACE_CLIENTS": random_terms(chance) if seed % 4 else ""})
    admission, model = Admission(settings), Model(settings)
    admission.set_ready(True)
    tasks, running, refused = {}, [], []

    async def serve(request):
        try:
            if not admission.enter_at_once(request[1], needs_slot=True):
                await admission.enter_queue(request[1])
        except EndedError:
            refused.append(request)
            return
        running.append(request)
        try:
            await asyncio.Event().wait()
        finally:
            running.remove(request)
            admission.release(request[1])

    async def settle():
        for _ in range(4):
            await asyncio.sleep(0)

    for step in range(400):
        if chance.random() < 0.55 or not model.running:
            request = step, chance.choice(NAMES)
            tasks[request] = asyncio.create_task(serve(request), name="request")
            model.come(request)
        else:
            request = chance.choice(model.running * 3 + model.waiting)
            tasks[request].cancel()
            model.leave(request)
        await settle()
        assert (running, refused) == (model.running, model.refused), step
        assert (admission.slots.inflight, admission.slots.queued) == (len(running), len(model.waiting))
        labels = [
            Counter(settings.clients.label_of(name) for _, name in part) for part in (running, model.waiting)
        ]
        assert list(admission.slots.by_label()) == labels

    # All at once, so that slots are handed to requests that are already cancelled.
    for task in chance.sample(list(tasks.values()), len(tasks)):
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    assert (admission.slots.inflight, admission.slots.queued, admission.slots.by_label()) == (0, 0, ({}, {}))
