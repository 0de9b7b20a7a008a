"""Whatever the client has had nothing of is sent again, but only if the worker was lost."""

import pytest

from tests.support import streams, wire
from tests.support.engine import ANSWER, ERROR, json_response
from tests.support.recovering import DYING_WORDS, ask, begin, hear
from tests.support.streams import DONE, EVENTS_BY_PATH, event

SERVER_ERROR = json_response(ERROR, "500 Internal Server Error")
PLAIN = wire.response(b'{"data": [{"embedding": [0.5]}]}')
LAST_BYTES = {"nothing": b"", "a 500": SERVER_ERROR, "half a head": PLAIN[:20], "half a body": PLAIN[:-5]}


async def lose(engine, call, last_bytes=b""):
    engine.worker.script = None
    engine.die()
    call.send(last_bytes)
    call.close()


@pytest.mark.parametrize("last", LAST_BYTES)
@pytest.mark.parametrize("path", ["/v1/embeddings", *EVENTS_BY_PATH])
async def test_a_plain_request_is_sent_again_byte_for_byte(tailrace, engine, worker, path, last):
    client, first = await begin(tailrace, engine, ask(path, [("Authorization", "Bearer k")], stream=False))
    await lose(engine, first, LAST_BYTES[last])
    await tailrace.wait_log(event="worker_state", state="suspect")
    worker.script = PLAIN
    engine.come_back()

    response = await client.read_response()
    assert (response.status, response.body) == (200, PLAIN.partition(b"\r\n\r\n")[2])
    assert [call.raw for call in worker.calls] == [first.raw] * 2
    line = await tailrace.request_line()
    assert (line["status"], line["recovery"]) == (200, "retried")


ABORTED = {
    "/v1/chat/completions": {"choices": [{"message": {"content": "Wat"}, "finish_reason": "abort"}]},
    "/v1/completions": {"choices": [{"text": "a", "finish_reason": "stop"}, {"finish_reason": "abort"}]},
    "/v1/messages": {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Wat"}]},
    "/v1/responses": {"object": "response", "status": "cancelled", "error": None, "output": []},
}


@pytest.mark.parametrize("path", ABORTED)
async def test_a_plain_answer_that_a_stopping_engine_aborted_is_sent_again(tailrace, engine, worker, path):
    client, first = await begin(tailrace, engine, ask(path, stream=False))
    await lose(engine, first, json_response(ABORTED[path]))
    await tailrace.wait_log(event="worker_state", state="suspect")
    worker.script = PLAIN
    engine.come_back()

    assert (await client.read_response()).body == PLAIN.partition(b"\r\n\r\n")[2]
    assert (await tailrace.request_line())["recovery"] == "retried"


async def test_a_plain_answer_that_a_living_worker_aborted_reaches_the_client(tailrace, engine):
    client, call = await begin(tailrace, engine, ask(stream=False))
    call.send(json_response(ABORTED[streams.CHAT]))

    assert (await client.read_response()).json() == ABORTED[streams.CHAT]
    line = await tailrace.request_line()
    assert (line["reason"], line["recovery"], len(engine.generations)) == ("engine_abort", None, 1)


@pytest.mark.parametrize(
    "last", [b"", wire.STREAM_HEAD + DYING_WORDS, wire.STREAM_HEAD + wire.chunk(b"data: {")]
)
@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_a_stream_with_no_event_yet_starts_again_in_every_dialect(tailrace, engine, worker, path, last):
    client, first = await begin(tailrace, engine, wire.post(path, streams.request_body(path)))
    await lose(engine, first, last)
    await tailrace.wait_log(event="worker_state", state="suspect")
    events = EVENTS_BY_PATH[path]()
    worker.script = wire.STREAM_HEAD + b"".join(map(wire.chunk, events)) + wire.LAST_CHUNK
    engine.come_back()

    response = await client.read_response()
    assert (response.body, response.ending) == (b"".join(events), "complete")
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"], line["findings"]) == ("completed", "retried", [])
    assert line["ttft_s"] >= line["recovery_s"]


@pytest.mark.parametrize(
    "request_",
    [
        wire.post("/v1/load_lora_adapter"),
        wire.post("/v1/responses/resp_1/cancel"),
        wire.post("/v1/responses", b'{"background": true}'),
        wire.request_head("DELETE", "/v1/models"),
    ],
)
async def test_what_may_change_the_worker_is_never_repeated(start, engine, worker, request_):
    tailrace = await start(RECOVER="true", ROUTES="/v1/*")
    client, call = await begin(tailrace, engine, request_)
    await lose(engine, call)
    assert (await client.read_response()).status == 502
    line = await tailrace.request_line()
    assert (line["recovery"], len(worker.calls)) == ("unsupported", 1)
    assert "never repeated" in line["recovery_reason"]


@pytest.mark.parametrize(
    ("answer", "status", "body", "ending"),
    [
        (SERVER_ERROR, 500, SERVER_ERROR.partition(b"\r\n\r\n")[2], "complete"),
        (wire.response(b"{}", status="503 Service Unavailable"), 503, b"{}", "complete"),
        (wire.STREAM_HEAD + DYING_WORDS, 200, event(ERROR) + DONE, "complete"),
        (wire.STREAM_HEAD + wire.chunk(b"data: {"), 200, b"data: {", "closed"),
        (PLAIN[:-5], 200, PLAIN[:-5].partition(b"\r\n\r\n")[2], "closed"),
    ],
)
async def test_an_error_from_a_worker_that_lives_on_reaches_the_client_unchanged(
    tailrace, engine, answer, status, body, ending
):
    client, call = await begin(tailrace, engine, ask())
    call.send(answer)
    call.close()
    response = await client.read_response()
    assert (response.status, response.body, response.ending) == (status, body, ending)
    line = await tailrace.request_line()
    assert (line["recovery"], line["recovery_s"], len(engine.generations)) == (None, None, 1)


async def test_a_worker_whose_health_fails_a_moment_after_its_error_is_lost(tailrace, engine, worker):
    response, call = await begin(tailrace, engine, ask(), 4)

    async def pass_once(probe):
        probe.send(wire.response(b"", ()))
        engine.die()

    worker.probes["/health"] = pass_once
    call.send(DYING_WORDS)
    await call.wait_closed()
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER
