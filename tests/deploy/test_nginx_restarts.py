"""The shipped nginx file while real tailrace processes stop, start and die."""

import asyncio
import contextlib
import itertools
import signal

import pytest

from tests.deploy.nginx_site import SHIPPED, at_most_once, site
from tests.support import wire
from tests.support.client import Client, fetch
from tests.support.fake_worker import FakeWorker
from tests.support.process import TailraceProcess
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import until
from tests.support.wire import reserved_address

CLIENTS = 8


@pytest.fixture
def addresses():
    with reserved_address() as first, reserved_address() as second:
        yield first, second


@pytest.fixture
async def launch(worker):
    """Waits run in threads, since the workers need this loop."""
    with contextlib.ExitStack() as stack:

        async def launch(address, its_worker=worker):
            process = stack.enter_context(TailraceProcess(LISTEN=address, WORKER_URL=its_worker.url))
            await asyncio.to_thread(process.wait_ready)
            return process

        yield launch
        await asyncio.to_thread(stack.close)


async def generate(call):
    for piece in [wire.STREAM_HEAD, *map(wire.chunk, chat_events()), wire.LAST_CHUNK]:
        await asyncio.sleep(0.005)  # so that a stop finds streams under way
        call.send(piece)


@pytest.mark.parametrize("shared", [False, True], ids=["two_workers", "one_worker"])
async def test_restarting_each_instance_under_load_fails_no_request_and_runs_none_twice(
    worker, launch, addresses, socket_dir, shared
):
    answers, numbers, done = {}, itertools.count(), asyncio.Event()

    async def keep_asking(front):
        while not done.is_set():
            name = f"load-{next(numbers)}"
            response = await fetch(front, wire.post(CHAT, request_body(), [("X-Request-Id", name)]))
            answers[name] = response.status, response.ending, response.body

    async def wait_serving(process):
        await asyncio.to_thread(process.wait_log, count=CLIENTS, event="request", status=200)

    async with FakeWorker(str(socket_dir / "other.sock")) as other, site(socket_dir, addresses) as front:
        worker.script = other.script = generate
        workers = [worker, worker if shared else other]
        processes = await asyncio.gather(*map(launch, addresses, workers))
        async with asyncio.TaskGroup() as load:
            for _ in range(CLIENTS):
                load.create_task(keep_asking(front))
            for process, address, its_worker in zip(processes, addresses, workers, strict=True):
                await wait_serving(process)
                process.send_signal(signal.SIGTERM)
                assert await asyncio.to_thread(process.wait) == 0
                await wait_serving(await launch(address, its_worker))
            done.set()

    assert set(answers.values()) == {(200, "complete", b"".join(chat_events()))}
    assert sorted(call.header("X-Request-Id") for call in worker.calls + other.calls) == sorted(answers)


@pytest.mark.parametrize(
    ("text", "status", "runs"), [(SHIPPED, 200, 2), (at_most_once(), 502, 1)], ids=["shipped", "at_most_once"]
)
@pytest.mark.parametrize("victim", ["relay", "keeper"])
async def test_a_killed_instances_request_runs_again_only_before_its_head(
    worker, tailrace, launch, addresses, socket_dir, text, status, runs, victim
):
    doomed = await launch(addresses[0])
    async with site(socket_dir, [addresses[0], tailrace.address], text) as front:
        with contextlib.ExitStack() as stack:

            async def begin_on_doomed(name):
                while True:
                    client = stack.enter_context(contextlib.closing(await Client.connect(front)))
                    await client.send(wire.post(CHAT, request_body(), [("X-Request-Id", name)]))
                    call = await worker.next_call()
                    if name not in (await tailrace.admin("/status")).body.decode():
                        return client, call
                    name += "+"

            streaming, begun = await begin_on_doomed("streaming")
            begun.send(wire.STREAM_HEAD, wire.chunk(chat_events()[0]))
            stream = await streaming.read_head()
            waiting, unanswered = await begin_on_doomed("waiting")
            worker.script = generate
            (doomed.relay if victim == "relay" else doomed).send_signal(signal.SIGKILL)

            assert (await stream.read_to_end()).ending in ("closed", "reset")
            assert (await waiting.read_response()).status == status
            await until(lambda: begun.closed and unanswered.closed, "the first runs to be stopped")

    names = [call.header("X-Request-Id") for call in worker.calls]
    assert [names.count(call.header("X-Request-Id")) for call in (begun, unanswered)] == [1, runs]
