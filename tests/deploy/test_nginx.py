"""The shipped nginx file in front of two instances."""

import random
import re
import socket

import pytest

from tests.deploy.nginx_site import SHIPPED, at_most_once, edited, site, with_cors
from tests.support import wire
from tests.support.client import fetch
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import until

ORIGIN = ("Origin", "https://app.example.com")
ALLOW_ORIGIN = "Access-Control-Allow-Origin"
WORKERS_CORS = [(ALLOW_ORIGIN, "*"), ("Access-Control-Expose-Headers", "X-Other")]
TOO_LARGE = [wire.JSON, ("Content-Length", 64 * 2**20 + 1)]
both_modes = pytest.mark.parametrize("text", [SHIPPED, at_most_once()], ids=["shipped", "at_most_once"])


@pytest.fixture
async def pair(start):
    return [await start(), await start()]


@pytest.fixture
async def front(pair, socket_dir):
    async with site(socket_dir, [instance.address for instance in pair]) as address:
        yield address


@pytest.fixture
async def stream(pair, front, worker):
    """A chat stream whose first event has arrived: its client, call and response."""
    client = await pair[0].connect(front)
    await client.send(wire.post(CHAT, request_body(), [("Accept-Encoding", "gzip")]))
    call = await worker.next_call()
    call.send(wire.STREAM_HEAD, wire.chunk(chat_events()[0]))
    response = await client.read_head()
    assert await response.read_body(len(chat_events()[0])) == chat_events()[0]
    return client, call, response


def error_of(response):
    assert response.header("Content-Type").startswith("application/json")
    return response.status, response.json()["error"]["code"]


def logged(pair, **fields):
    return [line for instance in pair for line in instance.log.find(event="request", **fields)]


async def drain(instance):
    assert (await fetch(instance.admin_address, wire.post("/drain?wait", b""))).status == 200


async def test_events_arrive_one_by_one(stream):
    _, call, response = stream
    sent, *rest = chat_events()
    for event in rest:
        call.send(wire.chunk(event))
        sent += event
        assert await response.read_body(len(sent)) == sent
    call.send(wire.LAST_CHUNK)
    assert (await response.read_to_end()).ending == "complete"


async def test_a_disconnect_reaches_the_worker_during_a_stream_and_before_a_head(pair, front, worker, stream):
    waiting = await pair[0].connect(front)
    await waiting.send(wire.post())
    for client, call in [(waiting, await worker.next_call()), stream[:2]]:
        client.close()
        await call.wait_closed()
    await until(lambda: len(logged(pair, reason="client_closed")) == 2, "both to be logged")
    assert len(worker.calls) == 2


@pytest.mark.parametrize("last", [b"", wire.chunk(b'data: {"half')], ids=["between_events", "in_an_event"])
async def test_a_cut_stream_reaches_the_client_as_an_error(worker, stream, last):
    _, call, response = stream
    call.send(last)
    call.close()
    assert (await response.read_to_end()).ending in ("closed", "reset")
    assert (b'"upstream_closed"' in response.body) == (not last)
    assert len(worker.calls) == 1


async def test_an_image_sized_body_survives_a_retry_and_one_over_the_limit_gets_json(pair, front, worker):
    worker.script = wire.response()
    body = random.Random(1).randbytes(12 * 2**20)
    await drain(pair[0])
    assert (await fetch(front, wire.post(body=body))).status == 200
    assert await pair[0].metric("tailrace_requests_total") > 0
    assert [call.body == body for call in worker.calls] == [True]
    assert error_of(await fetch(front, wire.request_head("POST", CHAT, TOO_LARGE))) == (413, "body_too_large")


async def test_client_log_and_worker_share_one_request_id(pair, front, worker):
    worker.script = wire.response()
    for given, expected in [("mine-1", "mine-1"), (None, "[0-9a-f]{32}"), ("x" * 129, "[0-9a-f]{32}")]:
        response = await fetch(front, wire.post(headers=[("X-Request-Id", given)] if given else []))
        used = response.header("X-Request-Id")
        assert re.fullmatch(expected, used)
        assert worker.calls[-1].header("X-Request-Id") == used
        await until(lambda used=used: logged(pair, request_id=used), "its log line")
    assert (await fetch(front, wire.get("/", [("X-Request-Id", "mine")]))).header("X-Request-Id") == "mine"


async def test_a_client_cannot_name_a_prefiller_or_forge_its_address(front, worker):
    worker.script = wire.response()
    names = ["x-prefiller-host-port", "X-PREFILLER-HOST-PORT", "x_prefiller_host_port", "X-Forwarded-For"]
    headers = [("Authorization", "Bearer key"), *((name, "forged.invalid:1") for name in names)]
    assert (await fetch(front, wire.post(headers=headers))).status == 200
    assert worker.calls[0].header("Authorization") == "Bearer key"
    assert not worker.saw(b"forged")


async def test_a_websocket_carries_bytes_both_ways(pair, front, worker):
    upgrade = [("Connection", "Upgrade"), ("Upgrade", "websocket")]
    client = await pair[0].connect(front)
    await client.send(wire.get("/v1/realtime?model=m", upgrade))
    call = await worker.next_call()
    assert call.header("Upgrade") == "websocket"
    call.send(wire.response_head(upgrade, "101 Switching Protocols"))
    assert (await client.read_head()).status == 101
    await client.send(b"up")
    await until(lambda: call.after_request == b"up", "the client's bytes")
    call.send(b"down")
    assert await client.receive_exactly(4) == b"down"
    client.close()
    await call.wait_closed()


async def test_only_the_api_is_exposed(front, worker):
    worker.script = wire.response()
    hidden = """/ /index.html /metrics /metrics/ //metrics /%6detrics /metrics?/v1/ /health /status /v1
        /versions /v1/../metrics /v1/%2e%2E/metrics /v1/..%2fmetrics /v1/%252e%252e/metrics /v1/..\\metrics
        /v1/..;/metrics /v1//../metrics /metrics/../v1/x /version/../metrics http://localhost/metrics
        /v1/load_lora_adapter"""
    for target in hidden.split():
        assert error_of(await fetch(front, wire.get(target))) == (404, "route"), target
    assert not worker.calls
    served = ["/version", "/v2/rerank", "/v1/models/org%2Fname-2.5", "/v1/other?after=..%25"]
    for target in served:
        assert (await fetch(front, wire.get(target))).status == 200
    assert [call.target for call in worker.calls] == served


async def test_the_read_timeout_is_over_30_minutes_and_never_repeats_a_request(pair, worker, socket_dir):
    timeouts = dict(re.findall(r"(?m)^ *(\w+_timeout) (\w+);", SHIPPED))
    assert timeouts == {"proxy_read_timeout": "1h", "proxy_connect_timeout": "3s", "keepalive_timeout": "0"}
    text = edited("proxy_read_timeout 1h", "proxy_read_timeout 1s")
    async with site(socket_dir, [instance.address for instance in pair], text) as front:
        assert error_of(await fetch(front, wire.post())) == (504, "no_answer")
    await until(lambda: logged(pair), "the request to be logged")
    assert len(worker.calls) == 1


async def test_an_instance_that_takes_no_connection_is_passed_over(tailrace, worker, socket_dir):
    worker.script = wire.response()
    text = edited("proxy_connect_timeout 3s", "proxy_connect_timeout 100ms")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        instances = [f"127.0.0.1:{full.getsockname()[1]}", tailrace.address]
        with socket.create_connection(full.getsockname()):
            async with site(socket_dir, instances, text) as front:
                assert [(await fetch(front, wire.post())).status for _ in range(2)] == [200, 200]
    assert len(worker.calls) == 2


@both_modes
async def test_a_503_is_retried_until_every_instance_has_given_one(pair, worker, socket_dir, text):
    worker.script = wire.response()
    async with site(socket_dir, [instance.address for instance in pair], text) as front:
        await drain(pair[0])
        assert [(await fetch(front, wire.post())).status for _ in range(4)] == [200] * 4
        assert await pair[0].metric("tailrace_requests_total") > 0
        await drain(pair[1])
        for _ in range(4):
            response = await fetch(front, wire.post())
            assert error_of(response) == (503, "draining")
            assert response.header("Retry-After")
    assert len(worker.calls) == 4


@both_modes
async def test_one_instance_is_enough_and_its_503_is_not_lost(tailrace, worker, socket_dir, text):
    worker.script = wire.response()
    body = b"x" * 2**17
    async with site(socket_dir, [tailrace.address], text) as front:
        assert [(await fetch(front, wire.post(body=body))).status for _ in range(4)] == [200] * 4
        await drain(tailrace)
        for _ in range(4):
            assert error_of(await fetch(front, wire.post())) == (503, "draining")
    assert [call.body for call in worker.calls] == [body] * 4


@both_modes
async def test_a_refused_request_waits_and_is_logged_once(start, worker, socket_dir, text):
    tailrace = await start(MAX_INFLIGHT=1, QUEUE_TIMEOUT="50ms")
    request = wire.post(body=b"x" * 2**20, headers=[("X-Request-Id", "same"), ("X-Tailrace-Once", "same")])
    await tailrace.send(wire.post())
    holder = await worker.next_call()
    async with site(socket_dir, [tailrace.address], text) as front:
        for _ in range(4):
            response = await fetch(front, request)
            assert (*error_of(response), response.header("Retry-After")) == (503, "queue_timeout", "1")
        worker.script = wire.response()
        holder.send(worker.script)
        await until(lambda: logged([tailrace], status=200), "the slot to be free")
        assert len(logged([tailrace], status=503)) == 4
        assert (await fetch(front, request)).status == 200


async def test_the_single_unit_is_served_on_the_backup_line(tailrace, worker, socket_dir):
    worker.script = wire.response()
    async with site(socket_dir, [None, None, tailrace.address]) as front:
        assert (await fetch(front, wire.post())).status == 200
        await drain(tailrace)
        assert error_of(await fetch(front, wire.post())) == (503, "draining")


async def test_with_no_instance_up_the_client_gets_json(socket_dir):
    async with site(socket_dir, []) as front:
        assert error_of(await fetch(front, wire.post())) == (502, "no_answer")


@pytest.mark.parametrize(("status", "calls"), [(503, 3), (500, 1), (502, 1), (504, 1), (429, 1)])
async def test_of_the_workers_own_errors_only_a_503_is_sent_again(front, worker, status, calls):
    # A 503 goes to both instances, and once more because the third is down.
    worker.script = wire.response(b'{"from": "worker"}', status=f"{status} Error")
    response = await fetch(front, wire.post())
    assert (response.status, response.json(), len(worker.calls)) == (status, {"from": "worker"}, calls)


async def test_a_request_that_the_worker_dropped_is_not_sent_again(front, worker):
    async def drop(call):
        call.close()

    worker.script = drop
    assert error_of(await fetch(front, wire.post())) == (502, "upstream_closed")
    assert len(worker.calls) == 1


async def test_no_connection_to_an_instance_is_reused(worker, socket_dir):
    worker.script = wire.response()
    async with site(socket_dir, [worker.url]) as front:
        assert (await fetch(front, wire.post())).status == 200
        await worker.calls[0].wait_closed()


async def test_without_the_cors_block_the_workers_headers_pass(front, worker):
    worker.script = wire.response(headers=WORKERS_CORS)
    assert (await fetch(front, wire.post(headers=[ORIGIN]))).header(ALLOW_ORIGIN) == "*"


async def test_the_cors_block_covers_preflight_and_every_error_once(pair, worker, socket_dir):
    worker.script = wire.response(headers=WORKERS_CORS)

    async def check(request, status):
        response = await fetch(front, request)
        assert (response.status, response.header(ALLOW_ORIGIN)) == (status, ORIGIN[1])
        assert response.header("Access-Control-Expose-Headers") == "X-Request-Id, Retry-After"
        assert "Origin" in response.values("Vary")
        return response

    async with site(socket_dir, [instance.address for instance in pair], with_cors()) as front:
        asks = [ORIGIN, ("Access-Control-Request-Headers", "authorization")]
        preflight = await check(wire.request_head("OPTIONS", CHAT, asks), 204)
        assert preflight.header("Access-Control-Allow-Headers") == "authorization"
        assert "POST" in preflight.header("Access-Control-Allow-Methods")
        assert not worker.calls
        await check(wire.post(headers=[ORIGIN]), 200)
        await check(wire.post(CHAT, headers=[ORIGIN], content_type="text/plain"), 415)
        await check(wire.get("/metrics", [ORIGIN]), 404)
        await check(wire.request_head("POST", CHAT, [ORIGIN, *TOO_LARGE]), 413)
        stranger = await fetch(front, wire.post(headers=[("Origin", ORIGIN[1] + ".invalid")]))
        assert stranger.header(ALLOW_ORIGIN) is None
        for instance in pair:
            await drain(instance)
        await check(wire.post(headers=[ORIGIN]), 503)
        for instance in pair:
            instance.request_stop()
        await until(lambda: all(instance.task.done() for instance in pair), "both to stop")
        await check(wire.post(headers=[ORIGIN]), 502)
