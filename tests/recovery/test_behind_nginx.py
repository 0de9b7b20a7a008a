"""Two instances behind the shipped nginx file, each with that site as its RECOVER_URL."""

import contextlib
import json

import pytest

from tests.deploy.nginx_site import SHIPPED, edited, site, with_keys
from tests.support import wire
from tests.support.engine import ANSWER, Engine
from tests.support.fake_worker import FakeWorker
from tests.support.process import attached
from tests.support.recovering import USAGE, ask, crash, hear, until_waiting
from tests.support.waiting import until

# As shipped, a client sends vLLM's key and names itself. With keys listed, nginx does both.
SITES = {
    "as_shipped": (SHIPPED, [("Authorization", "Bearer k"), ("X-Caller", "chat")]),
    "keyed": (with_keys(vllm="k", chat="for-chat"), [("X-Api-Key", "for-chat")]),
}


@pytest.fixture(params=SITES)
def site_name(request):
    return request.param


@pytest.fixture
def headers(site_name):
    return SITES[site_name][1]


@pytest.fixture
async def replicas(socket_dir, site_name):
    """Each has its `engine`, and the site's address as `front`. One request fills a caller's limit."""
    text = edited("tailrace_callers 128;", "tailrace_callers 1;", SITES[site_name][0])
    async with contextlib.AsyncExitStack() as stack:
        front, pair = f"unix:{socket_dir}/nginx.sock", []
        for number in range(2):
            worker = await stack.enter_async_context(FakeWorker(str(socket_dir / f"{number}.sock")))
            settings = {"RECOVER": "true", "RECOVER_URL": front, "CLIENT_HEADER": "X-Caller"}
            instance = await stack.enter_async_context(attached(worker, **settings))
            instance.engine, instance.front = Engine(worker), front
            instance.engine.key, instance.engine.holds = "k", True
            pair.append(instance)
        await stack.enter_async_context(site(socket_dir, [instance.address for instance in pair], text))
        yield pair


async def begin_on_either(replicas, request):
    """Returns the client, its call, the instance that has it, and the other one."""
    client = await replicas[0].send(request, address=replicas[0].front)
    busy = await until(lambda: [each for each in replicas if each.engine.generations], "a generation")
    [other] = set(replicas) - set(busy)
    return client, busy[0].engine.generations[0], busy[0], other


async def test_a_stream_goes_on_in_the_other_replica(replicas, headers):
    client, call, lost, other = await begin_on_either(replicas, ask(headers=headers, **USAGE))
    other.engine.holds = False
    call.send(wire.STREAM_HEAD, *map(wire.chunk, lost.engine.events_for(call)[:6]))
    crash(lost.engine, call)

    heard = hear(await client.read_response())
    assert (heard.text, heard.usage) == (ANSWER, lost.engine.generate(json.loads(call.body))[2])
    line = await lost.request_line()
    assert (line["outcome"], line["recovery"], line["recovery_via"]) == ("completed", "continued", "url")
    assert (await other.request_line(client="chat"))["request_id"] == line["request_id"]
    assert [len(each.log.find(event="request")) for each in replicas] == [1, 1]
    assert [len(each.engine.generations) for each in replicas] == [1, 1]


async def test_a_plain_request_waits_for_whichever_replica_is_back_first(replicas, headers):
    client, call, lost, other = await begin_on_either(replicas, ask(headers=headers, stream=False))
    other.worker.stop_listening()
    await other.wait_log(event="worker_state", state="stopping")
    lost.engine.die()
    call.reset()
    await other.request_line(reason="not_ready")
    await until_waiting(lost)
    other.engine.come_back()
    await other.worker.listen()

    line = await lost.request_line()
    assert (line["outcome"], line["recovery"], line["recovery_via"]) == ("completed", "retried", "url")
    assert (await client.read_response()).json()["choices"][0]["message"]["content"] == ANSWER
    assert [len(each.engine.generations) for each in replicas] == [1, 1]
