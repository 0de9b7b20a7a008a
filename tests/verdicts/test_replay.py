"""Real servers' answers get their expected verdicts through the live relay, and keep their bytes."""

import csv
import os
import re
from pathlib import Path

import h11
import pytest

from tests.support import wire
from tests.support.needs import missing
from tests.support.streams import only_event
from tests.verdicts.answers import streamed

CAPTURES = Path(__file__).parents[1] / "captures"
UNLOGGED = (b"GET /health ", b"GET /metrics ")


def rows_of(table, folder):
    """Each file in `folder`, with its outcome and findings."""
    with table.open(newline="") as lines:
        rows = [row for row in csv.DictReader(lines, delimiter="\t") if row["response"].startswith(folder)]
    assert rows
    return [
        (table.parent / row["response"], row["outcome"], set(row["findings"].split(",")) - {"-"})
        for row in rows
    ]


def decode(answer):
    """The status, whether it is an event stream, the body, and whether its framing is whole."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "h")]))
    parser.receive_data(answer)
    parser.receive_data(b"")
    while not isinstance(head := parser.next_event(), h11.Response):
        pass
    is_stream = dict(head.headers).get(b"content-type", b"").startswith(b"text/event-stream")
    body = b""
    try:
        while isinstance(part := parser.next_event(), h11.Data):
            body += part.data
    except h11.RemoteProtocolError:
        return head.status_code, is_stream, body, False
    return head.status_code, is_stream, body, True


def assert_relayed(response, body, outcome, findings, path):
    """An unfinished stream gets an error in place of its end, and every other answer keeps its bytes."""
    if outcome == "truncated" and "finish_missing" in findings:
        events = re.sub(rb"data: \[DONE\]\s*\Z", b"", body)
        assert response.body.startswith(events), path
        assert only_event(response.body[len(events) :])[1]["error"]["code"] == "unfinished", path
        assert response.ending != "complete", path
    else:
        assert (response.body, response.ending) == (body, "complete"), path


async def replay(tailrace, request, answer):
    async def send_and_close(call):
        call.send(answer)
        call.close()

    worker = tailrace.worker
    worker.script = send_and_close
    if request.startswith(b"GET /v1/models "):
        worker.probes["/v1/models"] = send_and_close
    return await tailrace.fetch(request)


@pytest.mark.parametrize("server", sorted(path.name for path in CAPTURES.iterdir() if path.is_dir()))
async def test_each_capture_gets_its_verdict_and_keeps_its_bytes(start, server):
    tailrace = await start(ROUTES="*", CONTENT_TYPE="pass")
    expected, logged = {}, {}
    for path, outcome, findings in rows_of(CAPTURES / "expected.tsv", server + "/"):
        request, answer = path.with_suffix(".request").read_bytes(), path.read_bytes()
        response = await replay(tailrace, request, answer)
        status, is_stream, body, whole = decode(answer)
        if request.startswith(b"GET /health "):
            assert response.status == 200, "tailrace answers this by itself"
        elif whole:
            assert response.status == status, path
            assert_relayed(response, body, outcome, findings, path)
        else:
            assert (response.status, response.body[: len(body)]) == (status, body), path
            if outcome == "truncated":
                assert response.ending != "complete", path
                assert only_event(response.body[len(body) :])[1]["error"]["code"] == "upstream_closed", path
        if request.startswith(UNLOGGED):
            continue
        if is_stream and request.split(b"\r\n")[0].endswith(b"HTTP/1.0"):
            findings.add("http10_hop")
        expected[path.stem] = outcome, sorted(findings)
        line = await tailrace.request_line(len(expected))
        logged[path.stem] = line["outcome"], sorted(line["findings"] or [])

    assert logged == expected
    assert await tailrace.metric("tailrace_requests_total") == len(expected)


def path_for(body):
    if re.search(rb'"response.created"|"object": ?"response"', body):
        return "/v1/responses"
    if b'"message_start"' in body or b'"stop_sequence"' in body:
        return "/v1/messages"
    return "/v1/completions" if b'"text_completion"' in body else "/v1/chat/completions"


@pytest.mark.parametrize("split", ["by line", "every 97 bytes"])
async def test_each_hosted_providers_stream_gets_its_verdict_and_keeps_its_bytes(start, split):
    table = os.environ.get("TEST_RECORDINGS_TABLE")
    if not table:
        missing("hosted providers' streams (set TEST_RECORDINGS_TABLE to their expected.tsv)")
    tailrace = await start(CONTENT_TYPE="pass")
    expected, logged = {}, {}
    for path, outcome, findings in rows_of(Path(table), "recorded/"):
        body = path.read_bytes()
        if split == "by line":
            pieces = body.splitlines(keepends=True)
        else:
            pieces = [body[at : at + 97] for at in range(0, len(body), 97)]
        # Their requests were not kept. An unreadable one turns off the rules that need it.
        response = await replay(tailrace, wire.post(path_for(body), b"unknown"), streamed(pieces))
        assert_relayed(response, body, outcome, findings, path)
        expected[path.stem] = outcome, sorted(findings)
        line = await tailrace.request_line(len(expected))
        logged[path.stem] = line["outcome"], sorted(line["findings"])

    assert logged == expected


def as_sent(path):
    """The request and the answer of a saved case, with whatever framing the files lack."""
    saved, request = path.read_bytes(), path.with_suffix(".request")
    head, body = re.split(rb"\r?\n\r?\n", saved, maxsplit=1) if saved.startswith(b"HTTP/") else (b"", saved)
    is_stream = b"text/event-stream" in head if head else not body.startswith(b"{")
    status = f"{int(head.split()[1]) if head else 200} Any"
    answer = wire.response_head([wire.SSE if is_stream else wire.JSON, wire.CHUNKED], status)
    answer += wire.chunked([body[at : at + 97] for at in range(0, len(body), 97)])
    asked = request.read_bytes() if request.exists() else b"unknown"
    if not asked.startswith(b"POST "):
        return (
            wire.post("/v1/audio/transcriptions" if b"transcription" in body else path_for(body), asked),
            answer,
            body,
        )
    return wire.post(asked.split()[1].decode(), re.split(rb"\r?\n\r?\n", asked, maxsplit=1)[1]), answer, body


@pytest.mark.parametrize("which", ["cases", "more recordings"])
async def test_each_case_gets_its_verdict_and_keeps_its_bytes(start, which):
    table = CAPTURES.parent / "cases/expected.tsv"
    if which != "cases":
        recordings = os.environ.get("TEST_RECORDINGS_TABLE") or missing(
            "recordings (set TEST_RECORDINGS_TABLE)"
        )
        table = Path(recordings).parent / "recorded/more/expected.tsv"
    tailrace = await start(ROUTES="*")
    expected, logged = {}, {}
    for path, outcome, findings in rows_of(table, ""):
        if not path.name.startswith("paste-"):
            request, answer, body = as_sent(path)
            assert_relayed(await replay(tailrace, request, answer), body, outcome, findings, path)
            expected[path.stem] = outcome, sorted(findings)
            line = await tailrace.request_line(len(expected))
            logged[path.stem] = line["outcome"], sorted(line["findings"])

    assert logged == expected
