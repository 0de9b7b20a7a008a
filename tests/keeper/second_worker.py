"""Gives a relay two orders, which start and stop a second worker through the table. Import it first.

SIGUSR1 starts a worker beside the serving one, proves it and promotes it. SIGUSR2 stops the worker whose id
is in $TMPDIR/doomed, and lets the other serve.
"""

import asyncio
import math
import os
import signal
from pathlib import Path

import structlog

from proxy.runtime.tasks import first
from proxy.service import Service
from proxy.worker.lifecycle import Failure

log = structlog.get_logger()


async def start_second(wiring):
    second = wiring.workers.add(wiring.launches.next)
    assert await second.spawn() is None
    assert await second.until_ready() is None
    wiring.workers.promote(second)
    log.info("second_promoted")


async def stop_doomed(wiring):
    workers = wiring.workers
    doomed = workers.get(int(Path(os.environ["TMPDIR"], "doomed").read_text()))
    [other] = set(workers) - {doomed}
    workers.promote(other)
    obstacle = await doomed.stop(doomed.give_up(Failure("operator", "The test asked.")), wiring.requests)
    abandoned = [worker.id for worker in workers if math.isfinite(worker.evidence.abandoned_at)]
    workers.remove(doomed)
    log.info("doomed_stopped", obstacle=obstacle, abandoned=abandoned)


async def obey(service):
    orders, loop = asyncio.Queue(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, orders.put_nowait, start_second)
    loop.add_signal_handler(signal.SIGUSR2, orders.put_nowait, stop_doomed)
    while order := await orders.get():
        await order(service.wiring)


async def run_and_obey(service, run=Service.run):
    await first(run(service), obey(service))


Service.run = run_and_obey
