"""Orderings that the random faults hit only now and then. A prelude brings each about every time."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.worker.managed_rig import admin, eventually, managed, samples, send

ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "pace": 0.02, "stream": True}
SLOW = {"prompt": "Hi", "max_tokens": 2, "pace": 0.3}
LEADER_IS_SLOW_TO_END_REQUESTS = """
import asyncio
from proxy.handover.all_requests import AllRequests

async def end_all(self, *args, end_all=AllRequests.end_all):
    await asyncio.sleep(0.2)
    await end_all(self, *args)

AllRequests.end_all = end_all
"""
RESTART_COMES_AS_THE_FIRST_START_ENDS = """
import asyncio
from proxy.worker.supervisor import Supervisor

async def prepare(self, prepare=Supervisor._prepare):
    failure = await prepare(self)
    if self.save().run == 1:
        while not self._parts.traffic.is_queued():
            await asyncio.sleep(0.01)
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, self.restart)
    return failure

Supervisor._prepare = prepare
"""


def ask_slowly(tailrace):
    with send(tailrace.address, "POST", "/v1/completions", SLOW) as answer:
        return answer.status


def test_request_held_in_an_old_relay_waits_for_the_worker_that_a_restart_brings(socket_dir):
    with (
        managed(
            socket_dir, prelude=LEADER_IS_SLOW_TO_END_REQUESTS, MAX_INFLIGHT=1, HOLD_TIMEOUT=30
        ) as tailrace,
        ThreadPoolExecutor(1) as pool,
    ):
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", ENDLESS):
            held = pool.submit(ask_slowly, tailrace)
            eventually(lambda: samples(tailrace, "tailrace_requests_")["queued",])
            assert tailrace.reload().returncode == 0
            admin(tailrace, "/restart", "POST")
            # The old relay lists its requests for this only after it has heard of the drain.
            assert json.loads(admin(tailrace, "/status")[1])["drain_phase"] == "closed"
        assert held.result() == 200


def test_worker_that_is_to_be_restarted_as_it_becomes_ready_gets_no_held_request(socket_dir):
    with managed(socket_dir, prelude=RESTART_COMES_AS_THE_FIRST_START_ENDS, HOLD_TIMEOUT=30) as tailrace:
        assert ask_slowly(tailrace) == 200
        assert tailrace.wait_log(event="worker_state", state="stopping")["previous"] == "starting"
