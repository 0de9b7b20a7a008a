"""The one line that each request logs."""

import asyncio
import json

from tests.support import wire
from tests.support.streams import CHAT, chat_events, request_body

FIELDS = {
    *("event", "request_id", "protocol", "peer", "client", "user_agent", "method", "path", "model", "stream"),
    *("status", "outcome", "reason", "error_type", "error_code", "findings", "finish_reasons", "events"),
    *("bytes_in", "bytes_out", "input_tokens", "output_tokens"),
    *("queue_s", "ttft_s", "max_gap_s", "client_stall_s", "duration_s"),
}


async def test_the_line_describes_the_request(start):
    tailrace = await start(CLIENT_HEADER="X-Team")
    headers = [("User-Agent", "tester/1.0"), ("x-team", "search"), ("X-Request-Id", "r-1")]
    _, call, response = await tailrace.begin_stream(wire.post(CHAT + "?a=1", request_body(), headers))
    await asyncio.sleep(0.03)  # a duration to be measured
    call.send(wire.chunked(chat_events()))
    await response.read_to_end()
    line = await tailrace.request_line()

    expected = {
        "request_id": "r-1",
        "client": "search",
        "user_agent": "tester/1.0",
        "method": "POST",
        "path": CHAT,
        "stream": True,
        "status": 200,
        "outcome": "completed",
        "reason": None,
        "error_type": None,
        "error_code": None,
        "bytes_in": len(request_body()),
        "bytes_out": len(b"".join(chat_events())),
    }
    assert {name: line[name] for name in expected} == expected
    assert line["protocol"]
    assert line["peer"].startswith("127.0.0.1")
    assert 0.02 < line["duration_s"] < 30
    assert not line["client_stall_s"]


async def test_every_kind_of_ending_logs_one_line_with_every_field_and_is_counted_once(tailrace):
    await tailrace.relay(wire.post(), wire.response())
    await tailrace.relay(wire.post(), wire.response(status="500 Oops"))
    await tailrace.fetch(wire.get("/elsewhere"))
    await tailrace.fetch(b"not http at all\r\n\r\n")
    (await tailrace.begin())[0].reset()
    (await tailrace.begin())[1].close()
    (await tailrace.begin_stream())[1].close()
    outcomes = ["cancelled", "completed", "failed", "http_error", "rejected", "rejected", "truncated"]
    await tailrace.request_line(len(outcomes))
    await tailrace.wait_idle()

    for outcome in outcomes:
        assert await tailrace.metric("tailrace_requests_total", outcome=outcome) == outcomes.count(outcome)
    lines = tailrace.log.find(event="request")
    assert sorted(line["outcome"] for line in lines) == outcomes
    for line in lines:
        assert not FIELDS - set(line)
        assert (line["client"], line["user_agent"]) == (None, None)


async def test_no_prompt_output_query_or_credential_is_logged_or_measured(start):
    tailrace = await start(LOG_LEVEL="debug", WORKER_API_KEY="SECRET-key")
    headers = [("Authorization", "Bearer SECRET-token"), ("Cookie", "id=SECRET"), ("X-Api-Key", "SECRET")]
    request = wire.post(CHAT + "?key=SECRET", request_body(prompt="SECRET prompt"), headers)
    await tailrace.relay(request, wire.STREAM_HEAD + wire.chunked(chat_events(["SECRET output"])))
    await tailrace.relay(request, wire.STREAM_HEAD + b"SECRET in place of a chunk\r\n")
    await tailrace.relay(request, b"SECRET in place of a head\r\n\r\n")
    await tailrace.fetch(wire.get("/elsewhere?key=SECRET", headers))
    await tailrace.fetch(wire.get("http://user:SECRET@localhost/elsewhere"))
    await tailrace.fetch(wire.get("/v1/other?key=SECRET and a space"))
    await tailrace.fetch(wire.get(headers=[("Authorization ", "Bearer SECRET")]))
    await tailrace.request_line(7)

    assert "SECRET" not in json.dumps(tailrace.log.lines)
    assert b"SECRET" not in (await tailrace.admin("/metrics")).body


async def test_odd_bytes_from_a_client_stay_text_inside_one_line(start):
    tailrace = await start(CLIENT_HEADER="X-Team")
    odd = '"}, {"event": "forged\\n \xff\xfe'
    await tailrace.relay(wire.get("/v1/a%22b", [("User-Agent", odd), ("X-Team", odd)]), wire.response())
    line = await tailrace.request_line()
    assert line["user_agent"].startswith(odd[:-2])
    assert line["client"].startswith(odd[:-2])


async def test_health_and_the_workers_metrics_are_neither_logged_nor_counted(tailrace, worker):
    worker.script = wire.response(b"vllm:num_requests_running 0\n", [("Content-Type", "text/plain")])
    health, ready = await tailrace.fetch(wire.get("/health")), await tailrace.admin("/readyz")
    assert (health.status, health.json()) == (200, ready.json())
    assert (await tailrace.fetch(wire.get("/metrics"))).body == b"vllm:num_requests_running 0\n"
    await tailrace.fetch(wire.get("/v1/other"))

    assert (await tailrace.request_line())["path"] == "/v1/other"
    assert await tailrace.metric("tailrace_requests_total") == 1
