"""Runs tailrace under mixed traffic and worker faults, then checks that it holds nothing back."""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.soak import checks
from tests.soak.traffic import MAX_BODY, STALL_TIMEOUT_S, Traffic
from tests.support import stub_worker
from tests.support.process import TailraceProcess
from tests.support.waiting import eventually

CLIENTS = 12
# Fewer places than clients, so that requests queue and some are refused.
SETTINGS = {
    "MAX_INFLIGHT": 6,
    "MAX_QUEUE": 3,
    "QUEUE_TIMEOUT": 1,
    "MAX_BODY": MAX_BODY,
    "CLIENT_STALL_TIMEOUT": STALL_TIMEOUT_S,
    "WORKER_STALL_TIMEOUT": 3,
    "STOP_TIMEOUT": 1,
}
HELD = {
    "descriptors": "process_open_fds",
    "tasks": "tailrace_tasks",
    "slots": "tailrace_requests_inflight",
    "queued": "tailrace_requests_queued",
    "body bytes": "tailrace_body_bytes",
}
FAULTS = ("cut", "exit", "hang")


async def read_metrics(tailrace):
    async with aiohttp.request("GET", tailrace.admin_url + "/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


async def held_at_rest(tailrace):
    """The least of several readings, since a health probe holds a task and a descriptor for a moment."""
    readings = []
    for _ in range(10):
        await asyncio.sleep(0.23)  # out of step with the probes
        readings.append(await read_metrics(tailrace))
    return {name: min(reading[metric] for reading in readings) for name, metric in HELD.items()}


async def harm_worker(tailrace, rng, stop, period_s):
    """Returns the faults that it caused, with the worker ready again."""
    path = tailrace.wait_log(event="listening")["worker_address"].removeprefix("unix:")
    caused = Counter()
    for fault in itertools.cycle(FAULTS):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), rng.uniform(0.5, 1.5) * period_s)
        if stop.is_set():
            break
        starts = len(tailrace.log.find(event="worker_state", state="starting"))
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session:
            (await session.post(f"http://worker/stub/{fault}")).close()
        caused[fault] += 1
        if fault != "cut":
            await wait_replaced(tailrace, starts)
    return caused


async def wait_replaced(tailrace, starts):
    def is_replaced():
        states = [line["state"] for line in tailrace.log.find(event="worker_state")]
        return states.count("starting") > starts and states[-1] == "ready"

    # Each look reads the whole log, which is long.
    await asyncio.to_thread(eventually, is_replaced, "the next worker", timeout=90, period_s=0.25)


async def soak(tailrace, seconds, seed):
    process, traffic, stop = tailrace.relay, Traffic(tailrace.address), asyncio.Event()
    start = await held_at_rest(tailrace)
    memory, calm = [], asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for number in range(CLIENTS):
            group.create_task(traffic.run_client(random.Random(f"{seed}/{number}"), stop))
        faults = group.create_task(harm_worker(tailrace, random.Random(seed), calm, min(15, seconds / 6)))
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            await asyncio.sleep(1)
            memory.append(process.memory_info().rss)
        # A hang shows only while requests wait, so the traffic outlasts the last fault.
        calm.set()
        await faults
        stop.set()
    end = await held_at_rest(tailrace)
    counted = (await read_metrics(tailrace)).get("tailrace_requests_total", 0)
    lines = tailrace.log.find(event="request")
    show("visits", traffic.visits)
    show("worker faults", faults.result())
    show("verdicts", Counter(f"{line['outcome']}/{line['reason'] or '-'}" for line in lines))
    own_errors = [line for line in tailrace.lines if is_own_error(line)]
    return [
        *(checks.back_at_start(name, start[name], end[name]) for name in HELD),
        checks.flat_memory(memory),
        checks.one_verdict_each(traffic.sent, [line["request_id"] for line in lines], counted),
        checks.none_of("clients left waiting", traffic.stuck),
        checks.none_of("errors of tailrace's own", own_errors),
    ]


def is_own_error(line):
    if line["event"] == "request":
        return line["reason"] == "internal_error" or "observer_failed" in (line["findings"] or ())
    return line["event"] in ("not_json", "internal_error")


def show(title, counts):
    print(f"{title}:", ", ".join(f"{count} {name}" for name, count in counts.most_common()))


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="length of the traffic (default 600)")
    parser.add_argument("--seed", type=int, default=1, help="picks the traffic and the faults' times")
    options = parser.parse_args()
    if not 1 <= options.seconds <= 86400:
        parser.error("--seconds must be between 1 and 86400")
    print(f"Soaking for {options.seconds:g} s with seed {options.seed}", flush=True)
    with TailraceProcess("serve", "--", *stub_worker.COMMAND, "--uds", "{socket}", **SETTINGS) as tailrace:
        tailrace.wait_ready()
        results = asyncio.run(soak(tailrace, options.seconds, options.seed))
        # Before the stop, which a leaked slot would hold up.
        for passed, figures in results:
            print("ok    " if passed else "FAILED", figures, flush=True)
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
