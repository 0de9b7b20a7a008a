import json
from decimal import Decimal

import pytest

from proxy.relay import attempt
from tests.prefill.phases import ANSWER, BODY, HEADER, PARAMS, PREFILLED, TEXT, address_of, counts, reply, via
from tests.support import wire
from tests.support.fake_worker import FakeWorker
from tests.support.streams import CHAT

COMPLETIONS = "/v1/completions"
ODD_BODY = b"""{
  "model": "test-model", "prompt": "caf\xc3\xa9 \\ud83d\\ude00", "n" : 1 , "use_beam_search" : false ,
  "stream": true, "stream_options": {"include_usage": false}, "max_tokens": 50, "min_tokens": 5,
  "seed": 123456789012345678901234567890, "new": {"a": [0.10000000000000000001, 1e400, null]},
  "kv_transfer_params": {"remote_host": null}
}"""
ASKS_FOR_BLOCKS = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


def exactly(body):
    return json.loads(body, parse_float=Decimal)


async def test_both_phases_get_exactly_their_requests(split, prefiller, worker):
    tailrace = await split()
    headers = [("Authorization", "Bearer k"), ("Accept-Encoding", "gzip"), (HEADER, "second:1")]
    for count, (path, body) in enumerate(
        [(CHAT, ODD_BODY), (COMPLETIONS + "?a=1", ODD_BODY), (CHAT, b"\xef\xbb\xbf" + BODY)], 1
    ):
        response = await tailrace.fetch(via(prefiller, body, path, headers))
        assert (response.status, response.body) == (200, TEXT)
        first, second, sent = await prefiller.next_call(), await worker.next_call(), exactly(body)
        assert exactly(second.body) == sent | {"kv_transfer_params": PARAMS}
        kept = {name: value for name, value in sent.items() if name not in ("stream_options", "min_tokens")}
        one_token = {"stream": False, "max_tokens": 1, "max_completion_tokens": 1}
        assert exactly(first.body) == kept | one_token | {"kv_transfer_params": ASKS_FOR_BLOCKS}
        line = await tailrace.request_line(count)
        assert (line["prefill"], line["prefill_target"]) == ("handed_off", address_of(prefiller))
        for call in (first, second):
            assert (call.method, call.target, call.after_request) == ("POST", path, b"")
            assert (call.header("Authorization"), call.header(HEADER)) == ("Bearer k", None)
            assert call.header("X-Request-Id") == line["request_id"]
        assert (first.header("Accept-Encoding"), second.header("Accept-Encoding")) == (None, "gzip")
    assert (line["outcome"], line["bytes_in"]) == ("completed", len(body))
    assert await counts(tailrace) == [3, 0, 0]
    assert await tailrace.metric("tailrace_prefill_seconds_count") == 3


async def test_it_is_off_by_default(tailrace, prefiller):
    body = json.dumps({"kv_transfer_params": PARAMS}).encode()
    call, response = await tailrace.relay(via(prefiller, body), ANSWER)
    assert (call.body, response.status, prefiller.connections) == (body, 200, [])


async def test_an_unlisted_worker_is_not_contacted_even_by_a_redirect(split, prefiller, worker):
    tailrace = await split()
    async with FakeWorker() as other:
        by_name = address_of(prefiller).replace("127.0.0.1", "localhost")
        for count, named in enumerate([address_of(other), by_name, f"{address_of(other)}, {by_name}"], 1):
            assert (await tailrace.fetch(wire.post(CHAT, BODY, [(HEADER, named)]))).status == 403
            assert await tailrace.verdict(count) == (403, "rejected", "prefill_denied")
        assert not prefiller.connections
        prefiller.script = wire.response(b"", [("Location", other.url + CHAT)], "307 Temporary Redirect")
        assert (await tailrace.fetch(via(prefiller))).status == 502
        assert not other.connections
    assert not worker.calls


async def test_what_cannot_be_split_runs_locally(split, prefiller, worker):
    tailrace = await split()
    unsplittable = [
        {"n": 2},
        {"n": "2"},
        {"prompt": ["a", "b"]},
        {"prompt": [[1], [2]]},
        {"use_beam_search": True},
        {"prompt_embeds": "AAAA"},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 0},
        {"temperature": float("nan")},
    ]
    bodies = [json.dumps({"prompt": "a"} | fields).encode() for fields in unsplittable]
    bodies += [b"[]", b"{"]
    for body in bodies:
        assert (await tailrace.fetch(via(prefiller, body, COMPLETIONS))).status == 200
        assert (await worker.next_call()).body == body
    await tailrace.request_line(len(bodies), prefill="skipped")
    for request in (via(prefiller, path="/v1/embeddings"), wire.post(CHAT, BODY, [(HEADER, "")])):
        await tailrace.fetch(request)
        call = await worker.next_call()
        assert (call.body, call.header(HEADER)) == (BODY, None)
    assert not prefiller.connections
    for prompt in (b'["a"]', b"[1, 2]", b"[[1, 2]]"):
        await tailrace.fetch(via(prefiller, b'{"prompt": %b}' % prompt, COMPLETIONS))
    assert await counts(tailrace) == [3, 0, 0]


async def test_an_old_vllms_empty_block_list_is_handed_off(split, prefiller, worker):
    tailrace = await split()
    params = PARAMS | {"remote_block_ids": []}
    prefiller.script = reply(kv_transfer_params=params)
    assert (await tailrace.fetch(via(prefiller))).body == TEXT
    assert json.loads(worker.calls[0].body)["kv_transfer_params"] == params


async def reset(call):
    call.reset()


async def cut_short(call):
    call.send(PREFILLED[:-1])
    call.close()


FAILURES = [
    reply("500 Internal Server Error", kv_transfer_params=PARAMS),
    reply("503 Service Unavailable"),
    reply(error={"message": "out of memory"}, kv_transfer_params=PARAMS),
    reply(object="error", kv_transfer_params=PARAMS),
    reply(choices=[{"finish_reason": "error"}], kv_transfer_params=PARAMS),
    reply(choices=[]),
    *(reply(kv_transfer_params=params) for params in (None, {}, [1], "text", ASKS_FOR_BLOCKS)),
    reply(kv_transfer_params=PARAMS | {"remote_block_ids": None}),
    reply(kv_transfer_params=PARAMS | {"remote_block_ids": [], "remote_request_id": "a"}),
    reply(kv_transfer_params=PARAMS, padding="x" * 5000),
    wire.response(b"<html>"),
    ANSWER,
    b"not http\r\n\r\n",
    reset,
    cut_short,
    None,
    "refused",
]


@pytest.mark.parametrize("falls_back", [False, True])
async def test_a_failed_prefill_is_never_taken_for_a_good_one(
    split, prefiller, worker, monkeypatch, falls_back
):
    monkeypatch.setattr(attempt, "MAX_WHOLE_BYTES", 4096)
    tailrace = await split(PREFILL_TIMEOUT="300ms", **({"PREFILL_ON_FAILURE": "local"} if falls_back else {}))
    for script in FAILURES:
        prefiller.script = script
        if script == "refused":
            prefiller.stop_listening()
        response = await tailrace.fetch(via(prefiller))
        if falls_back:
            assert response.body == TEXT, script
            assert (await worker.next_call()).body == BODY
        else:
            assert (response.status, worker.calls) == (502, []), script
            assert "prefill_failed" in response.json()["error"].values()
    logged = {"prefill": "fell_back"} if falls_back else {"prefill": "failed", "reason": "prefill_failed"}
    await tailrace.request_line(len(FAILURES), **logged)
    warnings = tailrace.log.find(event=f"prefill_{logged['prefill']}")
    assert ["PREFILL_TIMEOUT" in line["message"] for line in warnings] == [s is None for s in FAILURES]
    assert await counts(tailrace) == [0, len(FAILURES), len(FAILURES) * falls_back]
    for call in prefiller.calls:
        await call.wait_closed()


async def test_a_4xx_is_the_clients_answer_even_with_a_fall_back(split, prefiller, worker):
    client = await (tailrace := await split(PREFILL_ON_FAILURE="local")).connect()
    error, retry = b'{"error": {"message": "no"}}', ("Retry-After", "7")
    answers = [
        (400, error, wire.response(error, [retry], "400 Bad Request")),
        (401, b"", wire.response(b"", [retry], "401 Unauthorized")),
        (429, error, wire.response_head([retry, wire.CHUNKED], "429 Busy") + wire.chunked([error])),
    ]
    for count, (status, body, prefiller.script) in enumerate(answers, 1):
        response = await client.ask(via(prefiller))
        assert (response.status, response.body, response.header("Retry-After")) == (status, body, "7")
        assert (await tailrace.verdict(count, prefill="refused"))[:2] == (status, "http_error")
    assert not worker.calls
