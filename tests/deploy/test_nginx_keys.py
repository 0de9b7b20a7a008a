"""Whom the shipped nginx file lets in, under which name, and how many of its requests at once."""

import asyncio
import os
import re
import resource
import signal
from collections import Counter

import pytest

from tests.deploy.nginx_site import SHIPPED, VLLM_KEY, edited, site, with_cors, with_keys, with_placeholders
from tests.deploy.test_nginx import ALLOW_ORIGIN, ORIGIN, error_of
from tests.support import wire
from tests.support.client import fetch
from tests.support.streams import CHAT
from tests.support.waiting import until

CHAT_KEY, EVALS_KEY = "sk-Chat+1.x/=", "sk-proj-" + "e" * 1000
KEYED = with_keys(chat=CHAT_KEY, evals=EVALS_KEY)
MARK = ("X-Tailrace-Recovery", "sender")
REFUSED = (401, "invalid_api_key")
LIMIT = int(re.search(r"limit_conn tailrace_callers (\d+);", SHIPPED)[1])
UPGRADE = [("Connection", "Upgrade"), ("Upgrade", "websocket")]


def bearer(key):
    return "Authorization", f"Bearer {key}"


def seen_from(address, text):
    """nginx then takes every client for one at this address."""
    pretence = "server_tokens off; set_real_ip_from unix:; real_ip_header X-From;"
    return edited("server_tokens off;", pretence, text), ("X-From", address)


def limited_to(count, text):
    return edited(f"tailrace_callers {LIMIT};", f"tailrace_callers {count};", text)


async def ask(front, *headers):
    return await fetch(front, wire.post(headers=headers))


@pytest.fixture
async def named(start, worker):
    worker.script = wire.response()
    return await start(CLIENT_HEADER="X-Caller", CLIENTS="chat evals")


@pytest.fixture
async def front(named, socket_dir):
    async with site(socket_dir, [named.address], KEYED) as address:
        yield address


def test_as_shipped_it_listens_on_loopback_alone():
    assert re.findall(r"(?m)^ *listen (.*);", SHIPPED) == ["127.0.0.1:80", "[::1]:80"]


@pytest.mark.parametrize("address", ["192.0.2.7", "2001:db8::7", "::ffff:192.0.2.7"])
async def test_without_keys_the_network_is_refused_wherever_it_listens(worker, socket_dir, address):
    text, source = seen_from(address, SHIPPED)
    worker.script = wire.response()
    async with site(socket_dir, [worker.url], text) as front:
        for headers in ([], [bearer("any")], [MARK], [("X-Forwarded-For", "127.0.0.1")]):
            assert error_of(await ask(front, source, *headers)) == (403, "local_only")
        assert not worker.calls
        for local in ("127.0.0.1", "::1"):
            assert (await ask(front, ("X-From", local))).status == 200


async def test_a_caller_is_named_by_its_key_alone_and_vllm_gets_its_own(named, front, worker):
    claim = [("X-Caller", "chat"), ("x-caller", "chat")]
    cases = [
        ([bearer(CHAT_KEY)], "chat"),
        ([("Authorization", f"bearer  {EVALS_KEY}"), *claim], "evals"),
        ([("X-Api-Key", EVALS_KEY), *claim], "evals"),
        ([bearer(EVALS_KEY), ("X-Api-Key", CHAT_KEY)], "evals"),
    ]
    for count, (headers, caller) in enumerate(cases, 1):
        assert (await ask(front, *headers)).status == 200
        assert (await named.request_line(count))["client"] == caller
    assert {call.header("Authorization") for call in worker.calls} == {f"Bearer {VLLM_KEY}"}
    assert not worker.saw(b"sk-")
    shown = [named.log.lines, (await named.admin("/metrics")).body, (await named.admin("/status")).body]
    assert not re.search(f"sk-Chat|sk-proj|{VLLM_KEY}", str(shown))


async def test_any_other_key_gets_a_401(front, worker):
    near = [CHAT_KEY.lower(), CHAT_KEY[:-1], CHAT_KEY + "x", CHAT_KEY.replace(".", "y"), f"{CHAT_KEY} x"]
    wrong = [form for key in [*near, VLLM_KEY, "", "no key"] for form in (bearer(key), ("X-Api-Key", key))]
    for header in [*wrong, ("Authorization", CHAT_KEY), ("X-Caller", "chat"), MARK]:
        response = await ask(front, header)
        assert (*error_of(response), response.header("WWW-Authenticate")) == (*REFUSED, "Bearer"), header
    for request in (wire.get("/v1/realtime", UPGRADE), wire.get("/version"), wire.get("/preflight")):
        assert error_of(await fetch(front, request)) == REFUSED
    assert not worker.calls


@pytest.mark.parametrize(
    ("text", "key", "error"),
    [
        (with_placeholders(), "a key for chat", REFUSED),
        (with_placeholders(), "the value of VLLM_API_KEY", REFUSED),
        (with_keys(chat=""), "", REFUSED),
        (with_keys(), CHAT_KEY, REFUSED),
        (with_keys(vllm=None, chat=CHAT_KEY), CHAT_KEY, (500, "no_vllm_key")),
        (with_keys(vllm=None, chat=CHAT_KEY), "other", (403, "local_only")),
    ],
    ids=["placeholder", "vllms_placeholder", "empty", "all_revoked", "no_vllm_key", "no_vllm_key_unlisted"],
)
async def test_a_keys_block_that_is_half_filled_in_opens_nothing(worker, socket_dir, text, key, error):
    text, source = seen_from("192.0.2.7", text)
    async with site(socket_dir, [worker.url], text) as front:
        for header in (bearer(key), ("X-Api-Key", key)):
            assert error_of(await ask(front, source, header)) == error
            assert error_of(await ask(front, source, header, MARK)) == error


async def test_a_reload_adds_and_revokes_keys(named, socket_dir):
    async def statuses():
        return [(await ask(front, bearer(key))).status for key in (CHAT_KEY, "new")]

    async def are_swapped():
        return await statuses() == [401, 200]

    async with site(socket_dir, [named.address], KEYED, reloadable=True) as front:
        assert await statuses() == [200, 401]
        path = socket_dir / "tailrace.conf"
        path.write_text(edited(CHAT_KEY, "new", path.read_text()))
        os.kill(int((socket_dir / "nginx.pid").read_text()), signal.SIGHUP)
        await until(are_swapped, "the new key to take the old one's place")


async def test_a_preflight_needs_no_key_and_reaches_no_worker(front, worker):
    asks = [ORIGIN, ("Access-Control-Request-Headers", "authorization")]
    response = await fetch(front, wire.request_head("OPTIONS", CHAT, asks))
    assert (response.status, response.header(ALLOW_ORIGIN)) == (204, "*")
    assert (response.header("Access-Control-Allow-Headers"), worker.calls) == ("authorization", [])


async def test_the_cors_block_lets_a_page_read_the_refusals(tailrace, worker, socket_dir):
    text = limited_to(1, with_keys(with_cors(), chat=CHAT_KEY))
    async with site(socket_dir, [tailrace.address], text) as front:
        await tailrace.begin(wire.post(headers=[bearer(CHAT_KEY)]), address=front)
        answers = [
            await fetch(front, wire.request_head("OPTIONS", CHAT, [ORIGIN])),
            await ask(front, ORIGIN),
            await ask(front, ORIGIN, bearer(CHAT_KEY)),
        ]
    assert [(one.status, one.header(ALLOW_ORIGIN)) for one in answers] == [
        (status, ORIGIN[1]) for status in (204, 401, 429)
    ]


async def test_a_websocket_gets_vllms_key_and_counts_while_it_is_open(tailrace, worker, socket_dir):
    async with site(socket_dir, [tailrace.address], limited_to(1, KEYED)) as front:
        request = wire.get("/v1/realtime", [*UPGRADE, bearer(CHAT_KEY)])
        client, call = await tailrace.begin(request, address=front)
        call.send(wire.response_head(UPGRADE, "101 Switching Protocols"))
        assert ((await client.read_head()).status, call.header("Authorization")) == (101, bearer(VLLM_KEY)[1])
        assert error_of(await fetch(front, request)) == (429, "too_many_requests")


@pytest.mark.parametrize(
    ("text", "key"), [(KEYED, CHAT_KEY), (SHIPPED, VLLM_KEY)], ids=["keyed", "as_shipped"]
)
async def test_second_attempts_keep_their_headers_and_are_outside_the_limit(
    tailrace, worker, socket_dir, text, key
):
    kept = [bearer(VLLM_KEY), MARK, ("X-Caller", "chat"), ("X-Forwarded-For", "192.0.2.7")]
    kept.append(("X-Tailrace-Further", "value"))
    first = wire.post(headers=[bearer(key), ("X-Caller", "chat")])
    async with site(socket_dir, [worker.url], limited_to(1, text)) as front:
        for request in (wire.post(headers=kept), first, wire.post(headers=kept)):
            _, call = await tailrace.begin(request, address=front)
        assert [(name, call.header(name)) for name, _ in kept] == kept
        assert (await fetch(front, first)).status == 429


async def test_no_client_can_pose_as_a_second_attempt(worker, socket_dir):
    # Before nginx had keys of its own, every client was given vLLM's.
    text = edited("# 10.0.0.7 ", "10.0.0.7 ", with_keys(chat=CHAT_KEY, earlier=VLLM_KEY))
    text, outside = seen_from("192.0.2.7", text)
    worker.script = wire.response()
    async with site(socket_dir, [worker.url], text) as front:
        for headers in ([bearer(CHAT_KEY)], [outside, bearer(CHAT_KEY)], [outside, bearer(VLLM_KEY)]):
            assert error_of(await ask(front, MARK, *headers)) == (403, "not_an_instance")
        assert error_of(await ask(front, MARK, ("X-From", "10.0.0.7"))) == REFUSED
        assert not worker.calls
        await ask(front, bearer(CHAT_KEY), (MARK[0], ""))
        await ask(front, MARK, bearer(VLLM_KEY), ("X-From", "10.0.0.7"))
    assert [call.header(MARK[0]) for call in worker.calls] == [None, MARK[1]]


async def test_a_long_name_does_not_escape_the_limit(tailrace, worker, socket_dir):
    request = wire.post(headers=[("X-Caller", "x" * 300)])
    async with site(socket_dir, [worker.url], limited_to(1, SHIPPED)) as front:
        await tailrace.begin(request, address=front)
        assert (await fetch(front, request)).status == 429


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], min(4096, limits[1])), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def flood(tailrace, front, *headers):
    """Sends 1,000 requests whose clients stay, and counts how nginx refuses them."""
    refusals, reached = Counter(), len(tailrace.worker.calls)
    for _ in range(1000):
        client = await tailrace.send(wire.post(headers=headers), address=front)
        while not client.has_input() and len(tailrace.worker.calls) == reached:
            await asyncio.sleep(0)
        reached = len(tailrace.worker.calls)
        if client.has_input():
            response = await client.read_response()
            refusals[*error_of(response), response.header("Retry-After")] += 1
    return refusals


@pytest.mark.parametrize(
    ("text", "batch", "chat"),
    [
        (KEYED, [bearer(EVALS_KEY), ("X-Caller", "chat")], [bearer(CHAT_KEY)]),
        (SHIPPED, [], [("X-Caller", "chat")]),
        (SHIPPED, [bearer("EMPTY")], [bearer("chat")]),
    ],
    ids=["keyed", "as_shipped_by_name", "as_shipped_by_key"],
)
async def test_a_thousand_batch_requests_leave_room_for_chat(
    tailrace, worker, socket_dir, many_files, text, batch, chat
):
    async with site(socket_dir, [worker.url], text) as front:
        assert await flood(tailrace, front, *batch) == {(429, "too_many_requests", "1"): 1000 - LIMIT}
        worker.script = wire.response()
        assert (await ask(front, *chat)).status == 200


async def test_without_the_limit_nginx_runs_out_of_connections_and_says_so(
    tailrace, worker, socket_dir, many_files
):
    async with site(socket_dir, [worker.url], limited_to(1000, SHIPPED)) as front:
        await flood(tailrace, front)
        assert error_of(await ask(front, ("X-Caller", "chat"))) == (503, "overloaded")
