"""Clients that are slow, many or rude."""

import contextlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.abuse.rig import MIB, SMALL, STREAM, heavy, read_answer, read_refusal, running, upload_head
from tests.support import wire
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("abuse"), pytest.mark.timeout(300)]


def test_requests_sent_a_byte_at_a_time_are_served(rig):
    with rig.under_load():
        clients = [rig.connect() for _ in range(20)]
        for byte in wire.post("/v1/stub/upload", b" " * 300):
            for client in clients:
                client.sendall(bytes([byte]))
        assert [read_answer(client) for client in clients] == [(200, {"bytes": 300})] * 20


@heavy
def test_heads_and_bodies_that_trickle_without_end_time_out():
    with running(BODY_TIMEOUT=2) as rig, rig.under_load():
        starts = [b"GET /v1/models HTTP/1.1\r\nX: ", upload_head(MIB)] * 50
        clients = [rig.connect(start) for start in starts]

        def trickle():
            for client in clients:
                client.sendall(b"a")
            return len(rig.tailrace.log.find(status=408)) == len(clients)

        eventually(trickle, "every request to time out")
        assert {read_refusal(client) for client in clients} == {(408, "body_timeout")}


@heavy
def test_a_body_of_one_byte_chunks_is_served(rig):
    with rig.under_load():
        head = wire.request_head("POST", "/v1/stub/upload", [wire.JSON, wire.CHUNKED])
        assert rig.ask(head + wire.chunk(b" ") * 300_000 + wire.LAST_CHUNK) == (200, {"bytes": 300_000})


@heavy
def test_a_flood_of_blank_lines_is_skipped(rig):
    with rig.under_load():
        assert rig.ask(b"\r\n" * 30 * MIB + SMALL) == (200, {"bytes": 2000})


@heavy
def test_thousands_of_idle_connections_are_absorbed():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        with running() as rig, rig.under_load(growth_mib=80):
            clients = [rig.connect() for _ in range(4000)]
            rig.check_serves()
            clients[-1].sendall(SMALL)
            assert read_answer(clients[-1])[0] == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@heavy
def test_200_uploads_of_60_mb_stay_near_the_budget():
    body = b" " * 60_000_000

    def upload(client):
        # Like most clients it sends everything before it reads. After the linger, that fails.
        with client:
            with contextlib.suppress(ConnectionError):
                client.sendall(body)
            return read_refusal(client)

    # The last client waits while gigabytes of the others' are read, and `sendall` times the whole upload.
    with (
        running(patience_s=180) as rig,
        rig.under_load(growth_mib=512 + 192),
        ThreadPoolExecutor(200) as pool,
    ):
        answers = pool.map(upload, [rig.connect(upload_head(len(body))) for _ in range(200)])
        rig.check_serves()
        answers = list(answers)
        print(f"{answers.count((200, None))} uploads were served")
        assert set(answers) == {(200, None), (503, "overloaded")}


@heavy
def test_refused_uploads_hold_no_memory_while_they_linger(rig):
    with rig.under_load(growth_mib=24):
        for _ in range(500):
            assert read_refusal(rig.connect(upload_head(60 * MIB) + bytes(MIB))) == (413, "body_too_large")


@pytest.mark.parametrize("sizes", [[MIB] * 7 + [2**17] * 8, [2**17] * 64], ids=["large then small", "small"])
def test_small_requests_pass_slow_uploads_that_fill_the_budget(rig, sizes):
    with rig.under_load():
        clients, held = [], 0
        for size in sizes:
            clients.append(rig.connect(upload_head(size) + bytes(size - 1)))
            held += size - 1
            if size == MIB or len(clients) in (1, len(sizes)):
                eventually(lambda held=held: rig.metric("body_bytes") == held, "the uploads to be held")
        assert 8 * MIB - held < 100
        rig.check_serves()
        assert read_refusal(clients[0]) == (503, "overloaded")
        clients[-1].sendall(b" ")
        assert read_answer(clients[-1]) == (200, {"bytes": sizes[-1]})


def test_pipelined_requests_are_answered_in_order(rig):
    with rig.under_load():
        client = rig.connect(b"".join(wire.post("/v1/stub/upload", bytes(size)) for size in range(100)))
        with client.makefile("rb") as answers:
            for size in range(100):
                assert answers.readline().startswith(b"HTTP/1.1 200")
                while answers.readline().strip():
                    pass
                expected = json.dumps({"bytes": size}).encode()
                assert answers.read(len(expected)) == expected


@heavy
def test_clients_that_pipeline_megabytes_and_never_read_are_absorbed(rig):
    with rig.under_load():
        clients = [rig.connect(wire.get("/health") * 50_000) for _ in range(30)]
        rig.check_serves()
        assert all(client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200" for client in clients)


@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=heavy)])
def test_a_storm_of_resets_leaves_nothing_behind(rig, rounds):
    with rig.under_load():
        for number in range(rounds):
            for sent in (b"", STREAM[:20], STREAM[:-5], STREAM, b"\x16\x03\x01"):
                with rig.connect(sent) as client:
                    wire.reset_on_close(client)
            if number % 20 == 0:
                rig.check_serves()
    eventually(lambda: rig.metric("requests_inflight") == 0, "every slot to be free")
