"""The benchmark's figures count only if its generator notices a proxy that damages a stream."""

import dataclasses
import http.client
import http.server
import random
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from tests.bench import generator, loads, shapes
from tests.bench.generator import BenchError
from tests.bench.plan import REQUEST_LABEL, Plan
from tests.support import needs

TOKENS = 5
EVENTS = TOKENS + 2  # with the role event and [DONE]
PLAN = Plan(
    scripts=[shapes.chat(random.Random(0), TOKENS)],
    routes=shapes.PROBE_ROUTES,
    requests=1,
    spacing_s=0,
    tick_s=0.001,
    window_start_s=0,
    window_s=0,
)
PLAIN_PLAN = dataclasses.replace(PLAN, scripts=[shapes.embedding(random.Random(0), 40)])
DONE = b"data: [DONE]\n\n"
LAST_CHUNK = b"0\r\n\r\n"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    needs.program("cc")
    return generator.build(tmp_path_factory.mktemp("loadgen"))


def chunked(body, size=100):
    parts = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts) + LAST_CHUNK


def plain(body, length=None):
    return shapes.PLAIN_HEAD % (len(body) if length is None else length) + body


def ask_worker(handler, worker_port):
    with closing(http.client.HTTPConnection("127.0.0.1", worker_port)) as worker:
        worker.request("POST", handler.path, handler.rfile.read(int(handler.headers["content-length"])))
        return worker.getresponse().read()


@contextmanager
def proxy(worker_port, rewrite, head):
    """Serves one request, sending `rewrite(the worker's body)` after the head."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = ask_worker(self, worker_port)
            with suppress(ConnectionError):  # the generator leaves at the first wrong byte
                self.wfile.write(head + rewrite(body))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout = 30
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        try:
            yield server.server_port
        finally:
            thread.join()


def run_through(rewrite, program, folder, plan=PLAN, head=shapes.STREAM_HEAD):
    with generator.started(program, [plan], folder) as load, proxy(load.worker_port, rewrite, head) as port:
        return load.run(port)


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_intact_stream_passes_however_it_is_chunked(program, tmp_path, size):
    reading = run_through(lambda body: chunked(body, size), program, tmp_path)
    assert reading.event_delay.total == EVENTS


DAMAGE = {
    "altered byte": (lambda body: chunked(body[:700] + b"\0" + body[701:]), "body byte 700 is 0x00"),
    "lost byte": (lambda body: chunked(body[:2] + body[3:]), "body byte 2 is 0x61"),
    "lost last byte": (lambda body: chunked(body[:-1]), "ended early"),
    "lost last event": (lambda body: chunked(body.removesuffix(DONE)), "ended early"),
    "extra event": (lambda body: chunked(body + DONE), "never sent"),
    "another id": (lambda body: chunked(body.replace(b'00000000"', b'00000001"')), "is 0x31, but .* 0x30"),
    "no final chunk": (lambda body: chunked(body).removesuffix(LAST_CHUNK), "connection broke"),
    "bad framing": (lambda body: chunked(body).replace(b"\r\n", b"\n", 1), "framing is broken"),
}


@pytest.mark.parametrize(("rewrite", "complaint"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_stream_fails_the_run(program, tmp_path, rewrite, complaint):
    with pytest.raises(BenchError, match=complaint):
        run_through(rewrite, program, tmp_path)


def test_counting_accepts_reencoded_events_but_not_a_lost_one(program, tmp_path):
    plan = dataclasses.replace(PLAN, count_only=True)
    reading = run_through(lambda body: chunked(body.replace(b'":', b'": '), 1), program, tmp_path, plan)
    assert reading.event_delay.total == EVENTS
    with pytest.raises(BenchError, match="ended early"):
        run_through(lambda body: chunked(body.removesuffix(DONE)), program, tmp_path, plan)


def test_each_run_of_one_generator_is_counted_alone(program, tmp_path):
    with generator.started(program, [PLAN, dataclasses.replace(PLAN, requests=3)], tmp_path) as load:
        totals = [load.run(load.worker_port, plan_index=index).event_delay.total for index in (0, 1, 0)]
    assert totals == [EVENTS, 3 * EVENTS, EVENTS]


def test_mixed_scripts_with_messages_larger_than_a_socket_buffer_arrive_whole(program, tmp_path):
    filler = "x" * 8_000_000
    large = shapes.stream_script(
        "/v1/completions",
        {"prompt": filler + REQUEST_LABEL},
        [(0, f"data: {filler}{REQUEST_LABEL}\n\n".encode()), (1, DONE)],
    )
    plan = dataclasses.replace(PLAN, scripts=[*PLAN.scripts, large], requests=6, spacing_s=0.01)
    with generator.started(program, [plan], tmp_path) as load:
        reading = load.run(load.worker_port)
    assert (reading.first_byte.total, reading.event_delay.total) == (6, 3 * EVENTS + 3 * 2)


@pytest.mark.parametrize(
    "frame", [plain, lambda body: shapes.STREAM_HEAD + chunked(body)], ids=["content-length", "chunked"]
)
def test_intact_plain_answer_passes_in_either_framing(program, tmp_path, frame):
    assert run_through(frame, program, tmp_path, PLAIN_PLAN, head=b"").event_delay.total == 1


PLAIN_DAMAGE = {
    "altered byte": (lambda body: plain(body[:700] + b"\0" + body[701:]), "body byte 700 is 0x00"),
    "short body": (lambda body: plain(body[:-1]), "ended early"),
    "empty body": (lambda body: plain(b""), "ended early"),
    "cut body": (lambda body: plain(body)[:-1], "connection broke"),
    "extra byte": (lambda body: plain(body + b" "), "never sent"),
    "length too small": (lambda body: plain(body, len(body) - 1), "longer than its Content-Length"),
    "length too large": (lambda body: plain(body, len(body) + 1), "connection broke"),
    "no framing": (lambda body: b"HTTP/1.1 200 OK\r\n\r\n" + body, "either chunks or a Content-Length"),
}


@pytest.mark.parametrize(("frame", "complaint"), PLAIN_DAMAGE.values(), ids=PLAIN_DAMAGE)
def test_damaged_plain_answer_fails_the_run(program, tmp_path, frame, complaint):
    with pytest.raises(BenchError, match=complaint):
        run_through(frame, program, tmp_path, PLAIN_PLAN, head=b"")


def run_closed_loop(program, folder, requests, at_once, own_connection):
    """Answers only when `at_once` requests wait. Returns each one's connection and its Connection header."""
    script = shapes.embedding(random.Random(0), 3, own_connection)
    plan = dataclasses.replace(PLAN, scripts=[script], requests=requests, at_once=at_once)
    seen, all_waiting = [], threading.Barrier(at_once, timeout=30)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self, self.headers["connection"]))
            body = ask_worker(self, load.worker_port)
            all_waiting.wait()
            self.wfile.write(plain(body))
            self.close_connection = False  # so that a new connection is the client's own doing

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False  # closing the server then waits for them
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            with generator.started(program, [plan], folder) as load:
                assert load.run(server.server_port).event_delay.total == requests
        finally:
            server.shutdown()
            thread.join()
    return seen


def test_closed_loop_keeps_its_count_on_as_many_connections(program, tmp_path):
    connections, headers = zip(*run_closed_loop(program, tmp_path, 20, 4, own_connection=False), strict=True)
    assert (len(connections), len(set(connections)), set(headers)) == (20, 4, {None})


def test_each_request_can_have_a_new_connection(program, tmp_path):
    connections, headers = zip(*run_closed_loop(program, tmp_path, 20, 4, own_connection=True), strict=True)
    assert (len(connections), len(set(connections)), set(headers)) == (20, 20, {"close"})


def test_saturated_answers_are_small_and_have_hundreds_of_lengths():
    lengths = {len(script.response[-1].event) for script in loads.saturated(0.5, False).scripts}
    assert len(lengths) > 300
    assert 250 < min(lengths) < max(lengths) < 2200


def test_window_of_steps_holds_whole_batches_however_short_it_is_asked_to_be():
    plan = loads.steps(0.1)
    assert plan.window_s >= 80 * plan.tick_s
    first, last = (plan.scripts[0].response[place].tick * plan.tick_s for place in (1, -1))
    assert first < plan.window_start_s < plan.window_start_s + plan.window_s < last
