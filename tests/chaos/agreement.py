"""Whether a log line tells the truth about what a client received. It uses none of tailrace's code."""

import json
import re

from tests.chaos.plans import WORKERS_OWN

OUR_LAST_EVENT = re.compile(
    rb'(?:event: error\n)?data: (\{[^\n]*"server_error"[^\n]*|\{"type":"error"[^\n]*)\n\n\Z'
)
OUR_STATUS = {"rejected": 503, "failed": 502, "cancelled": 502, "timed_out": 504}


def assert_agrees(plan, response, line, times_at_worker):
    assert times_at_worker <= (0 if line["outcome"] == "rejected" else 1)
    if plan.fault == "leave":
        assert line["outcome"] != "completed"
        return
    assert response.status == line["status"]
    assert response.header("X-Request-Id") == plan.request_id
    if response.reason == "Status":
        assert_agrees_with_relayed_answer(plan, response, line)
    else:
        assert response.ending == "complete"
        assert response.status == OUR_STATUS[line["outcome"]]
        assert response.json()["error"]["code"] == line["reason"]


def assert_agrees_with_relayed_answer(plan, response, line):
    outcome, body, meant = line["outcome"], response.body, b"".join(plan.payloads)
    assert response.status == plan.status
    assert (outcome == "http_error") == (response.status >= 400)

    ours = OUR_LAST_EVENT.search(body) if plan.stream else None
    relayed = body[: ours.start()] if ours else body
    assert meant.startswith(relayed), "the bytes are not the worker's"
    if line["reason"] != "client_stall":
        assert line["bytes_out"] == len(relayed)

    has_it_all = relayed == plan.good_answer and (plan.stream or response.ending == "complete")
    assert (outcome == "completed") == has_it_all
    if response.ending == "complete":
        assert body == meant, "a cut answer looks complete"
    if response.status >= 400 or not plan.stream:
        return

    has_workers_error = any(WORKERS_OWN.encode() in block for block in relayed.split(b"\n\n")[:-1])
    assert (outcome == "failed") == has_workers_error
    if plan.fault == "garbage_event" and outcome == "completed":
        assert "bad_event" in line["findings"]
    is_between_events = not relayed or relayed.endswith(b"\n\n")
    if ours:
        assert is_between_events
        assert outcome != "completed"
        assert has_workers_error or json.loads(ours[1])["error"]["code"] == line["reason"]
    elif is_between_events and relayed != meant:
        assert line["reason"] == "client_stall", "the stream was ended with no error event"
