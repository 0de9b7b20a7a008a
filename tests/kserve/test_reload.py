"""gRPC clients of a real tailrace, while its relay is replaced."""

import asyncio
import contextlib
import itertools
import os
import queue
import re
import signal
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub as Stub

from proxy.kserve.bridge import GOAWAY
from tests.kserve.messages import is_final, output, request
from tests.support import alterations
from tests.support.blocking import admin, launched, launches
from tests.support.process import altered, is_alive, managed
from tests.support.stub_worker import MODEL
from tests.support.waiting import eventually

TIMEOUT_S = 30
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
PING, PING_ANSWER = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0]), bytes([0, 0, 8, 6, 1, 0, 0, 0, 0])
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
TEXT = " t0 t1 t2 t3"


@pytest.fixture(params=["tcp", "unix"])
def listen(request, socket_dir):
    return "127.0.0.1:0" if request.param == "tcp" else f"unix:{socket_dir}/grpc.sock"


@contextlib.contextmanager
def running(folder, listen="127.0.0.1:0", **settings):
    """With `grpc_address` and a `channel`."""
    with managed(folder, GRPC_LISTEN=listen, **settings) as tailrace:
        tailrace.wait_ready()
        tailrace.grpc_address = tailrace.wait_log(event="listening")["grpc_address"]
        with grpc.insecure_channel(tailrace.grpc_address, OPTIONS) as tailrace.channel:
            yield tailrace
    assert not tailrace.log.find(event="old_relay_lost")


def reload(tailrace):
    """Returns the old relay."""
    old, result = tailrace.relay, tailrace.reload()
    assert result.returncode == 0, result.stderr
    return old


def wait_for_exit(relay):
    eventually(lambda: not is_alive(relay))


def infer(channel, request_id=""):
    reply = Stub(channel).ModelInfer(request(model=MODEL, request_id=request_id), timeout=TIMEOUT_S)
    return output(reply)[0]


def infer_afresh(address, request_id=""):
    with grpc.insecure_channel(address, OPTIONS) as channel:
        return infer(channel, request_id)


@contextlib.contextmanager
def greeted(tailrace):
    """A connection that has got the server's first bytes, and that no GOAWAY will close."""
    host, port = tailrace.grpc_address.split(":")
    with socket.create_connection((host, port), TIMEOUT_S) as connection:
        connection.sendall(HTTP2_GREETING)
        assert connection.recv(1)
        yield connection


def read_until_closed(connection):
    """Answers pings, since grpcio would wait 20 s for that."""
    heard, answered = b"", 0
    while chunk := connection.recv(4096):
        heard += chunk
        for ping in re.findall(PING + b"(.{8})", heard, re.DOTALL)[answered:]:
            connection.sendall(PING_ANSWER + ping)
            answered += 1
    return heard


def test_no_call_fails_or_runs_twice_through_reloads(tmp_path, listen):
    stopped, answered, numbers = threading.Event(), [], itertools.count()

    def ids():
        """Each is noted once its call has returned."""
        while not stopped.is_set():
            yield (request_id := f"call-{next(numbers)}")
            answered.append(request_id)

    def call_shared():
        for request_id in ids():
            assert infer(tailrace.channel, request_id) == TEXT

    def call_afresh():
        for request_id in ids():
            assert infer_afresh(tailrace.grpc_address, request_id) == TEXT

    def call_with_tritonclient():
        prompt = triton.InferInput("text_input", [1], "BYTES")
        prompt.set_data_from_numpy(np.array([b"Hi"], dtype=object))
        with triton.InferenceServerClient(tailrace.grpc_address) as client:
            for request_id in ids():
                client.infer(MODEL, [prompt], request_id=request_id, client_timeout=TIMEOUT_S)

    async def call_with_aio():
        async with grpc.aio.insecure_channel(tailrace.grpc_address, OPTIONS) as channel:
            for request_id in ids():
                await Stub(channel).ModelInfer(request(model=MODEL, request_id=request_id), timeout=TIMEOUT_S)

    clients = [
        call_shared,
        call_shared,
        call_afresh,
        call_with_tritonclient,
        lambda: asyncio.run(call_with_aio()),
    ]
    with running(tmp_path, listen) as tailrace, ThreadPoolExecutor(len(clients)) as pool:
        calling = [pool.submit(client) for client in clients]
        try:
            for _ in range(3):
                wait_for_exit(reload(tailrace))
        finally:
            stopped.set()
        for client in calling:
            client.result()
    lines = tailrace.log.find(protocol="grpc")
    assert sorted(line["request_id"] for line in lines) == sorted(answered)
    peer = "unix" if listen.startswith("unix:") else "127.0.0.1"
    assert {(line["outcome"], line["peer"]) for line in lines} == {("completed", peer)}


def test_an_open_stream_stays_with_the_old_relay_after_that_has_closed_its_other_connections(tmp_path):
    with running(tmp_path) as tailrace, greeted(tailrace) as deaf, contextlib.ExitStack() as stack:
        requests, worker = queue.SimpleQueue(), launched(tailrace)
        stack.callback(requests.put, None)
        replies = Stub(tailrace.channel).ModelStreamInfer(iter(requests.get, None), timeout=TIMEOUT_S)

        def text():
            pieces = [next(replies)]
            while not is_final(pieces[-1]):
                pieces.append(next(replies))
            return "".join(output(piece)[0] for piece in pieces)

        requests.put(request(model=MODEL, stream=True))
        assert text() == TEXT
        worker.suspend()
        try:
            requests.put(request(model=MODEL, request_id="across", stream=True))
            eventually(lambda: "across" in admin(tailrace, "/status")[1])
            old = reload(tailrace)
        finally:
            worker.resume()
        assert text() == TEXT
        assert infer(tailrace.channel) == TEXT

        assert GOAWAY in read_until_closed(deaf)  # so grpcio has begun to stop
        requests.put(request(model=MODEL, stream=True))
        assert text() == TEXT
        assert is_alive(old)
        requests.put(None)
        assert list(replies) == []
        wait_for_exit(old)


def test_neither_a_watch_nor_an_idle_channel_keeps_an_old_relay(tmp_path):
    with running(tmp_path) as tailrace, grpc.insecure_channel(tailrace.grpc_address, OPTIONS) as idle:
        assert infer(idle) == TEXT
        health = health_pb2_grpc.HealthStub(tailrace.channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S)
        assert next(watch).status == SERVING
        old = reload(tailrace)
        with pytest.raises(grpc.RpcError, match="Call Watch again"):
            next(watch)
        assert watch.code() == grpc.StatusCode.UNAVAILABLE
        watch, other = (health.Watch(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S) for _ in range(2))
        assert next(watch).status == next(other).status == SERVING
        wait_for_exit(old)
        assert infer(idle) == TEXT

        other.cancel()
        admin(tailrace, "/drain", "POST")
        assert next(watch).status == NOT_SERVING


def test_calls_wait_at_the_same_address_while_a_killed_relay_is_replaced(tmp_path, listen):
    with running(tmp_path, listen) as tailrace:
        wait_for_exit(reload(tailrace))
        (killed := tailrace.relay).send_signal(signal.SIGKILL)
        wait_for_exit(killed)
        assert infer(tailrace.channel) == TEXT
        assert launches(tailrace) == 1


def test_a_second_tailrace_cannot_take_the_address_before_or_after_a_reload(tmp_path, listen):
    with running(tmp_path, listen) as tailrace:
        for _ in range(2):
            with managed(tmp_path, GRPC_LISTEN=tailrace.grpc_address) as second:
                assert second.wait() == 2
            assert "GRPC_LISTEN: cannot listen on" in second.log.tail()
            assert infer_afresh(tailrace.grpc_address) == TEXT
            wait_for_exit(reload(tailrace))


def test_the_sockets_file_has_the_umasks_mode_and_lasts_as_long_as_the_service(tmp_path, socket_dir):
    path = socket_dir / "grpc.sock"
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o007))
        tailrace = stack.enter_context(running(tmp_path, f"unix:{path}"))
        made = path.stat()
        assert stat.filemode(made.st_mode) == "srwxrwx---"
        wait_for_exit(reload(tailrace))
        assert tailrace.reload("MAX_INFLIGHT=many").returncode == 2
        (killed := tailrace.relay).send_signal(signal.SIGKILL)
        wait_for_exit(killed)
        assert infer(tailrace.channel) == TEXT
        assert (path.stat().st_ino, path.stat().st_mode) == (made.st_ino, made.st_mode)
    assert not list(socket_dir.iterdir())
    assert [left.name for left in tmp_path.rglob("*")] == [f"tailrace-{os.geteuid()}"]


def test_a_new_relay_that_dies_with_its_server_built_takes_no_connection_with_it(tmp_path, listen):
    with running(tmp_path, listen) as tailrace:
        result = tailrace.reload("--environment", env=altered({}, alterations.death_once_prepared))
        assert (result.returncode, "status 9" in result.stderr) == (1, True), result.stderr
        assert infer_afresh(tailrace.grpc_address) == TEXT


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_wildcard_takes_both_families_and_the_log_names_each_peer(tmp_path):
    with running(tmp_path, ":0") as tailrace:
        port = tailrace.grpc_address.rpartition(":")[2]
        for host in ("127.0.0.1", "[::1]"):
            assert infer_afresh(f"{host}:{port}") == TEXT
            tailrace.wait_log(protocol="grpc", peer=host.strip("[]"))


def test_a_reload_cannot_change_the_address(tmp_path, socket_dir):
    with running(tmp_path) as tailrace:
        for address in (f"unix:{socket_dir}/grpc.sock", ""):
            result = tailrace.reload(f"GRPC_LISTEN={address}")
            assert (result.returncode, "GRPC_LISTEN cannot change" in result.stderr) == (2, True)
        assert not list(socket_dir.iterdir())
        assert infer(tailrace.channel) == TEXT


def test_an_idle_worker_counts_as_ready_and_only_an_inference_wakes_it(tmp_path):
    with running(tmp_path, IDLE_STOP=0.5) as tailrace:
        stub, health = Stub(tailrace.channel), health_pb2_grpc.HealthStub(tailrace.channel)

        def is_ready():
            return (
                stub.ServerReady(service_pb2.ServerReadyRequest()).ready
                and stub.ModelReady(service_pb2.ModelReadyRequest(name=MODEL)).ready
                and stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=MODEL)).name == MODEL
                and health.Check(health_pb2.HealthCheckRequest()).status == SERVING
            )

        def is_idle():
            assert is_ready()
            return tailrace.log.find(event="worker_state", state="idle")

        eventually(is_idle)
        assert is_ready()
        wait_for_exit(reload(tailrace))
        assert is_ready()
        assert not stub.ModelReady(service_pb2.ModelReadyRequest(name="other")).ready
        assert launches(tailrace) == 1
        assert infer(tailrace.channel) == TEXT
        assert launches(tailrace) == 2


def test_a_request_on_an_old_relays_stream_wakes_an_idle_worker(tmp_path):
    with running(tmp_path, IDLE_STOP=0.5) as tailrace, contextlib.ExitStack() as stack:
        requests = queue.SimpleQueue()
        stack.callback(requests.put, None)
        replies = Stub(tailrace.channel).ModelStreamInfer(iter(requests.get, None), timeout=TIMEOUT_S)
        requests.put(request(model=MODEL))
        assert output(next(replies)) == [TEXT]
        reload(tailrace)
        eventually(lambda: tailrace.log.find(event="worker_state")[-1]["state"] == "idle")
        requests.put(request(model=MODEL))
        assert output(next(replies)) == [TEXT]
