"""`check` on what tailrace itself ended or answered, held against the relay's log line."""

import json

import pytest

from proxy import exchange
from proxy.exchange import SHUTDOWN, TOO_LONG, WORKER_LOST, WORKER_SILENT, Ending
from proxy.relay.notices import error_body, error_event
from tests.diagnose.pastes import FORMS, MARGINS, fence
from tests.diagnose.saved import CURL_18, summary
from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, chat_events, event, request_body
from tests.verdicts.answers import ROLE, TEXT, ask, deliver, streamed

IN_A_STREAM = ["SHUTDOWN", "OPERATOR", "WORKER_LOST", "WORKER_HUNG", "WORKER_SILENT", "TOO_LONG", "OWN_FAULT"]


def of_check(verdict):
    return verdict["outcome"], verdict["reason"], [found["name"] for found in verdict["findings"]]


def of_log(line):
    return line["outcome"], line["reason"], line.get("findings") or []


def unmarked(error):
    return error.replace(b',"source":"tailrace"', b"")


def saved_forms(client, response):
    raw = bytes(client.received)
    curl = raw[: raw.index(b"\r\n\r\n") + 4] + response.body
    text = response.body.decode()
    pastes = [text.replace("\n", "\r\n"), text.rstrip(), fence(text), MARGINS["kubectl"](text)]
    return [raw, curl, response.body, *(paste.encode() for paste in pastes)]


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_every_ending_of_a_stream_gets_the_relays_verdict(path, tailrace, check):
    events = EVENTS_BY_PATH[path]()
    # The second stream has a finding of its own, which must stay.
    cases = [
        (name, sent) for name in IN_A_STREAM for sent in ([], [*events[:2], b"data: oops\n\n", events[2]])
    ]
    for count, (name, sent) in enumerate(cases, 1):
        client, call, response = await tailrace.begin_stream(ask(path))
        await deliver(call, response, sent)
        tailrace.service.wiring.relay.live.end_admitted(getattr(exchange, name))
        await response.read_to_end()

        line = await tailrace.request_line(count)
        assert line["reason"] == getattr(exchange, name).reason
        for saved in [*saved_forms(client, response), response.body + CURL_18]:
            verdict = check(saved, ask(path))
            assert (*of_check(verdict), verdict["events"]) == (*of_log(line), line["events"]), saved
        assert of_check(check(response.body)) == of_log(line)


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_a_stream_that_strict_ended_gets_the_relays_verdict(path, start, check):
    tailrace = await start(STRICT=True)
    client, call = await tailrace.begin(ask(path))
    call.send(streamed([*EVENTS_BY_PATH[path]()[:3], DONE]))
    response = await client.read_response()

    line = await tailrace.request_line()
    assert of_log(line) == ("truncated", "unfinished", ["finish_missing"])
    for saved in saved_forms(client, response):
        assert of_check(check(saved, ask(path))) == of_log(line)


async def test_a_choice_that_strict_missed_is_named_even_without_the_request(start, check):
    tailrace = await start(STRICT=True)
    request = wire.post(CHAT, b'{"n": 2, ' + request_body()[1:])
    _, response = await tailrace.relay(request, streamed(chat_events()))

    logged = of_log(await tailrace.request_line())
    assert of_check(check(response.body, request)) == of_check(check(response.body)) == logged


async def test_a_workers_error_before_ours_still_decides(tailrace, check):
    client, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, [ROLE, event({"error": {"message": "no", "code": 500}})])
    call.close()
    await response.read_to_end()

    assert of_check(check(bytes(client.received))) == of_log(await tailrace.request_line())


def test_an_ending_that_a_rule_causes_has_that_finding(check):
    verdict = check(ROLE + error_event(exchange.IN_A_LOOP, CHAT))
    assert of_check(verdict) == ("cancelled", "output_loop", ["output_loop"])


def test_a_person_is_told_tailraces_words_also_from_an_array(run):
    text = (ROLE + TEXT[0] + error_event(TOO_LONG, CHAT)).decode()
    _, out, _ = run(FORMS["indented array"](text).encode())
    assert out.startswith("timed_out (max_duration)")
    assert f"tailrace's own: {TOO_LONG.message}" in " ".join(out.split())


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
def test_a_workers_error_that_looks_like_ours_is_the_workers(path, check):
    start, ours = b"".join(EVENTS_BY_PATH[path]()[:3]), error_event(WORKER_SILENT, path)
    for alike in [
        unmarked(ours),
        ours.replace(b'"tailrace"', b'"gateway"'),
        ours.replace(b'"worker_silent"', b"504"),
        ours + DONE,
    ]:
        assert summary(check(start + alike)) == ("failed", "inband_error")


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
@pytest.mark.parametrize("after", [b"bash-5.1$ ", b"Any idea?\n", b"\nreal\t0m1.2s\nuser\t0m0.0s\n"])
def test_our_error_is_still_ours_with_other_text_after_it(path, after, check):
    stream = b"".join(EVENTS_BY_PATH[path]()[:3]) + error_event(WORKER_SILENT, path)
    assert of_check(check(stream + after)) == ("timed_out", "worker_silent", [])


async def test_our_plain_errors_get_the_relays_verdict(start, check):
    tailrace = await start(MAX_BODY="1KiB")
    refused = [
        wire.post(CHAT, b"x" * 2000),
        wire.post(CHAT, request_body(), content_type="text/plain"),
        wire.get("/nowhere"),
        wire.get("/v1/models#part"),
    ]
    for count, case in enumerate([*refused, WORKER_LOST, WORKER_SILENT, TOO_LONG, SHUTDOWN], 1):
        if isinstance(case, Ending):
            client, _ = await tailrace.begin(ask())
            tailrace.service.wiring.relay.live.end_admitted(case)
        else:
            client = await tailrace.send(case)
        response = await client.read_response()

        line = await tailrace.request_line(count)
        for saved in saved_forms(client, response):
            assert of_check(check(saved, ask())) == of_log(line), saved


def test_a_workers_plain_error_with_our_code_is_the_workers(check):
    theirs = unmarked(error_body(exchange.QUEUE_FULL))
    assert check(wire.response(theirs, status="503 Service Unavailable"))["outcome"] == "http_error"
    ours = json.loads(error_body(exchange.DRAINING))
    assert check(json.dumps(ours).encode())["outcome"] == "rejected"
    assert check(wire.response(json.dumps(ours).encode()))["outcome"] == "failed"


@pytest.mark.parametrize("name", exchange.ENDINGS)
def test_our_error_is_known_by_its_marker_whatever_it_says(name, check):
    ending = exchange.ENDINGS[name].saying("Other words.")
    is_in_a_stream = ending.outcome == "truncated"
    verdict = check(ROLE + error_event(ending, CHAT) if is_in_a_stream else error_body(ending))
    assert f"{verdict['outcome']}/{verdict['reason']}" == name


def test_a_capture_says_whose_error_it_holds_also_if_the_worker_was_another_tailrace(check):
    head = b"X-Tailrace-Capture: 1\r\nX-Tailrace-Outcome: http_error/worker_5xx\r\n\r\n"
    saved = b"HTTP/1.1 502 \r\nContent-Type: application/json\r\n" + head + error_body(WORKER_LOST)
    assert of_check(check(saved)) == ("http_error", "worker_5xx", [])
