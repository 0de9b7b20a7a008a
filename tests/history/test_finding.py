"""GET /requests, and what /status shows of requests that are still open."""

import json
import signal
import time

import pytest

from proxy.report.answers import ids_in
from tests.history.asking import WHOLE, account, ask, cut, look_up
from tests.support import stub_worker, wire
from tests.support.process import TailraceProcess, attached, driven, until_gone
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, event
from tests.support.waiting import until

ID_BY_PATH = {CHAT: "cmpl-1", "/v1/completions": "cmpl-1", "/v1/responses": "resp_1", "/v1/messages": "msg_1"}


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_a_stream_is_found_by_either_id_while_it_runs_and_afterwards(start, path):
    tailrace, events = await start(CLIENT_HEADER="X-Team"), EVENTS_BY_PATH[path]()
    request = ask("a/b?c&d", ("X-Team", "ads"), path=path, temperature=0.5, seed=2**63 - 1, top_p="0.9")
    _, call, response = await tailrace.begin_stream(request)
    await call.send_apart(map(wire.chunk, events[:2]))
    await response.read_body(len(b"".join(events[:2])))
    live = await account(tailrace, ID_BY_PATH[path])
    assert (live["request_id"], live["outcome"], live["live"]["events"]) == ("a/b?c&d", None, 2)

    call.send(wire.chunked(events[2:]))
    line = await tailrace.request_line(response_id=ID_BY_PATH[path], temperature=0.5, seed=2**63 - 1)
    found = await account(tailrace, " a/b?c&d\n")
    assert found == await account(tailrace, ID_BY_PATH[path])
    assert (found["caller"], found["live"], found["sampling"]["top_p"]) == ("ads", None, 0.9)
    steps = {step["what"]: step["after_s"] for step in found["timeline"]}
    assert line["ttft_s"] <= steps["The first output came."] <= line["duration_s"]
    assert len([what for what in steps if "queue" in what]) == 1
    assert list(steps)[-1] == f"It ended as completed after {len(events)} events."


@pytest.mark.parametrize(
    ("path", "asked", "answer", "expected"),
    [
        (
            CHAT,
            {"max_completion_tokens": 7},
            {
                "id": "c",
                "choices": [],
                "usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}},
            },
            {"response_id": "c", "max_tokens": 7, "cached_tokens": 8},
        ),
        (
            "/v1/responses",
            {"max_output_tokens": 7, "temperature": 0},
            {"id": "r", "status": "completed", "usage": {"input_tokens_details": {"cached_tokens": 0}}},
            {"response_id": "r", "max_tokens": 7, "temperature": 0, "cached_tokens": 0},
        ),
        (
            "/v1/messages",
            {"temperature": "my prompt", "seed": [1]},
            {"id": "m" * 999, "type": "message", "usage": {"input_tokens": 1, "cache_read_input_tokens": 8}},
            {"response_id": "m" * 256, "temperature": None, "seed": None, "cached_tokens": 8},
        ),
        ("/v1/embeddings", {}, {"id": "embd-1", "data": []}, {"response_id": "embd-1", "max_tokens": None}),
    ],
)
async def test_a_plain_answers_log_line_has_its_id_and_parameters(tailrace, path, asked, answer, expected):
    await tailrace.relay(
        ask("a", path=path, stream=False, **asked), wire.response(json.dumps(answer).encode())
    )
    assert (await tailrace.request_line()).items() >= expected.items()


async def test_cached_tokens_are_logged_though_the_usage_is_hidden_from_the_client(start):
    tailrace = await start(COUNT_TOKENS="true")
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
    *events, done = chat_events()
    answer = wire.chunked([*events, event({"id": "cmpl-1", "choices": [], "usage": usage}), done])
    _, response = await tailrace.relay(ask("a"), wire.STREAM_HEAD + answer)
    assert b"usage" not in response.body
    assert (await tailrace.request_line())["cached_tokens"] == 8


@pytest.mark.parametrize(
    "pasted",
    [
        *(
            '"two",',
            "< x-request-id: two",
            "-H 'X-Client-Id: chat' -H 'X-Request-Id: two'",
            '-H "X-Request-Id: two" -d @a.json',
        ),
        *(
            'data: {"id":"two","object":"chat.completion.chunk"}',
            "request_id='two'",
            "ChatCompletion(id='two', ",
        ),
    ],
)
def test_an_id_is_taken_from_what_was_copied_with_it(pasted):
    assert (ids_in(pasted)[0], ids_in(pasted)[-1]) == (pasted, "two")


@pytest.mark.parametrize("whole", ["job-id:7", "trace-id=abc", "user/id=42/turn-3", "ann's-1"])
def test_no_part_of_an_id_is_taken_for_another(whole):
    assert ids_in(f'"{whole}",') == [f'"{whole}",', whole]
    assert ids_in(f'"request_id": "{whole}",')[-1] == whole


async def test_an_unknown_id_is_told_how_far_back_the_history_goes(tailrace):
    assert "no request has been relayed" in (await look_up(tailrace, "a")).json()["error"]["message"]
    await tailrace.relay(ask("a"), WHOLE)
    response = await look_up(tailrace, "b")
    assert response.status == 404
    assert "the log" in response.json()["error"]["message"]
    assert response.json()["history"]["requests"] == {
        "count": 1,
        "since": (await account(tailrace, "a"))["at"],
    }
    assert (await look_up(tailrace, " ")).status == 400


@pytest.mark.parametrize("sent", ["x" * 129, "a b"])
async def test_an_id_that_tailrace_replaced_is_explained(tailrace, sent):
    _, response = await tailrace.relay(ask(sent), WHOLE)
    assert "X-Request-Id" in (await look_up(tailrace, sent)).json()["error"]["message"]
    assert await account(tailrace, response.header("X-Request-Id"))
    assert "replaced" not in (await look_up(tailrace, "usual")).json()["error"]["message"]


async def test_a_request_is_found_whatever_code_the_workers_error_has(tailrace):
    for number, code in enumerate([True, 1.5, 10**40, [1], "odd"]):
        error = event({"error": {"code": code}})
        await tailrace.relay(ask(f"r{number}"), wire.STREAM_HEAD + wire.chunked([error]))
        await tailrace.request_line(request_id=f"r{number}")
        assert (await account(tailrace, f"r{number}"))["outcome"] == "failed"


async def test_a_lookup_says_when_it_leaves_requests_out(tailrace):
    for count in range(1, 22):
        await tailrace.begin(ask("same"))
        found = (await look_up(tailrace, "same")).json()
        assert (len(found["requests"]), found["more"]) == (min(count, 20), count > 20)


async def test_a_huge_error_code_is_kept(tailrace):
    await tailrace.relay(ask("a"), wire.response(b'{"error":{"code":%d}}' % 10**40, status="500 Oh"))
    assert (await account(tailrace, "a"))["outcome"] == "http_error"


async def test_the_history_needs_the_token(start):
    assert (await look_up(await start(ADMIN_TOKEN="change-me"), "a")).status == 401


async def test_a_log_lines_level_fits_how_the_request_ended(tailrace):
    await tailrace.relay(ask("whole"), WHOLE)
    await tailrace.relay(ask("finding"), wire.STREAM_HEAD + wire.chunked(chat_events()[:-1]))
    await tailrace.relay(ask("mistake"), wire.response(status="400 Bad Request"))
    await tailrace.fetch(ask("refused", target="/nowhere"))
    (await tailrace.begin_stream(ask("left")))[0].close()
    await tailrace.relay(ask("fault"), wire.response(status="500 Oh"))
    await cut(tailrace, ask("cut"))
    expected = {
        "info": ("whole", "left"),
        "warning": ("finding", "mistake", "refused"),
        "error": ("fault", "cut"),
    }
    for level, names in expected.items():
        for name in names:
            assert (await tailrace.request_line(request_id=name))["level"] == level, name
    assert (await account(tailrace, "left"))["explanations"][0]["name"] == "cancelled/client_closed"


async def test_an_open_stream_shows_in_the_series_and_is_not_counted_again_at_its_end(tailrace):
    async def sums():
        points = (await tailrace.status())["series"]["points"]
        return [
            sum(point[name] for point in points)
            for name in ("started", "events", "first_tokens", "first_token_s")
        ]

    _, call, response = await tailrace.begin_stream(ask("a"))
    await call.send_apart(map(wire.chunk, chat_events()[:3]))
    await response.read_body(len(b"".join(chat_events()[:3])))
    *counts, first_token_s = await sums()
    assert counts == [1, 3, 1]
    call.send(wire.chunked(chat_events()[3:]))
    assert (await tailrace.request_line())["ttft_s"] == pytest.approx(first_token_s, abs=1e-5)
    assert await sums() == [1, 6, 1, first_token_s]


async def test_noting_the_open_requests_leaves_their_events_to_be_judged_in_batches(tailrace):
    _, call, response = await tailrace.begin_stream(ask("open"))
    live, events = tailrace.service.wiring.relay.live, chat_events()
    call.send(wire.chunk(first := b"".join(events[:2])))
    await response.read_body(len(first))
    [feed] = [request.response.feed for request in live]
    assert feed.has_output
    feed.add([events[1]], len(events[1]))
    [(_, noted)] = live.records(time.monotonic(), {}).values()
    assert (noted.ttft_s > 0, feed.payloads) == (True, [events[1]])


async def test_cancel_ends_one_row_or_one_caller_whatever_ids_they_share(start):
    tailrace = await start(CLIENT_HEADER="X-Team", MAX_INFLIGHT=3)
    for team in ("ads", "search", "search"):
        await tailrace.begin_stream(ask("same", ("X-Team", team)))
    await tailrace.send(ask("same", ("X-Team", "evals")))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    shown = await tailrace.status()
    slots = {
        "inflight": 3,
        "max_inflight": 3,
        "queued": 1,
        "max_queue": 1024,
        "queued_by_caller": {"evals": 1},
    }
    assert shown["slots"] == slots
    assert (await tailrace.post(f"/cancel?key={shown['requests'][3]['key']}")).json() == {"cancelled": 1}
    ended = (await look_up(tailrace, "same")).json()["requests"][-1]
    assert (ended["caller"], [step for step in ended["timeline"] if "queue" in step["what"]]) == ("evals", [])
    assert (await tailrace.post("/cancel?client=search")).json() == {"cancelled": 2}
    for query in ("", "?client=search", "?client=", "?client=ads&id=other"):
        assert (await tailrace.post(f"/cancel{query}")).status == 404
    assert [row["client"] for row in (await tailrace.status())["requests"]] == ["ads"]


async def test_a_request_that_an_operators_drain_cuts_says_so(start):
    tailrace = await start(DRAIN_TIMEOUT=0)
    _, _, response = await tailrace.begin_stream(ask("a"))
    await tailrace.post("/drain?wait")
    assert b"An operator drained tailrace" in (await response.read_to_end()).body
    found = await account(tailrace, "a")
    assert (found["reason"], found["message"][:19]) == ("shutdown", "An operator drained")


async def test_the_history_outlasts_a_reload_and_a_killed_relay(worker):
    async with attached(worker) as tailrace:
        await tailrace.relay(ask("before"), WHOLE)
        for _ in range(3):
            await tailrace.fetch(ask("refused", target="/nowhere"))
        _, call, response = await tailrace.begin_stream(ask("across"))
        old = await tailrace.reload()
        assert (await account(tailrace, "across"))["live"]
        call.send(wire.chunked(chat_events()))
        await response.read_to_end()
        assert (await account(tailrace, "across"))["outcome"] == "completed"
        await tailrace.fetch(ask("refused", target="/nowhere"))
        shown = await tailrace.status()
        assert [row["count"] for row in shown["recent_failures"]] == [4]
        assert sum(point["started"] for point in shown["series"]["points"]) == 6

        tailrace.close_clients()
        await until_gone(old)
        (await tailrace.leader()).kill()
        await tailrace.wait_log(event="relay_restarted")
        assert [(await account(tailrace, name))["outcome"] for name in ("before", "across")] == [
            "completed"
        ] * 2


async def test_a_cut_request_is_tied_to_the_workers_death_through_the_refusals_that_follow():
    command = [*stub_worker.COMMAND, "--uds", "{socket}", "--start-delay", "1"]
    async with driven(TailraceProcess("serve", "--", *command)) as tailrace:
        response = await (await tailrace.send(ask("cut", max_tokens=9999, pace=0.01))).read_head()
        await response.read_body(1)
        tailrace.process.worker_processes()[0].send_signal(signal.SIGKILL)
        await response.read_to_end()
        for _ in range(60):
            await tailrace.fetch(ask("refused", target="/nowhere"))

        async def is_tied():
            return "signal 9" in ((await account(tailrace, "cut"))["worker_then"] or "")

        await until(is_tied, "the request to be tied to the kill")
        listed = (await tailrace.status())["recent_failures"]
        assert [(row["request_id"], row["count"]) for row in listed] == [("refused", 60), ("cut", 1)]
        assert "signal 9" in listed[1]["worker_then"]
