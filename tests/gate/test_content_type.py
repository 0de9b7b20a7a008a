"""A JSON body sent without its type gets the advice that vLLM's own 400 lacks."""

import pytest

from tests.support import wire
from tests.support.refusals import refusal_message
from tests.support.streams import CHAT, EVENTS_BY_PATH

FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize("content_type", [None, "", FORM, "Application/X-WWW-Form-Urlencoded; charset=UTF-8"])
async def test_a_json_route_without_a_json_type_gets_a_415_that_shows_the_header(
    tailrace, worker, content_type
):
    for path in [*EVENTS_BY_PATH, "/v1/embeddings", CHAT + "?x=1"]:
        response = await tailrace.fetch(wire.post(path, content_type=content_type))
        assert "Content-Type: application/json" in await refusal_message(
            tailrace, response, 415, "content_type"
        )
    assert not worker.calls


async def test_a_chunked_body_without_a_type_is_refused_too(tailrace):
    response = await tailrace.fetch(wire.request_head("POST", CHAT, [wire.CHUNKED]) + wire.chunked([b"{}"]))
    await refusal_message(tailrace, response, 415, "content_type")


async def test_any_json_media_type_passes_as_it_was_written(tailrace):
    for content_type in (
        "application/json",
        "APPLICATION/JSON",
        "application/json;charset=utf-8",
        'Application/Json ; charset="UTF-8"; v=1',
        "application/vnd.api+json",
        "application/merge-patch+JSON; charset=utf-8",
    ):
        call, _ = await tailrace.relay(wire.post(CHAT, content_type=content_type), wire.response())
        assert call.header("Content-Type") == content_type


async def test_requests_without_a_body_or_off_the_json_routes_need_no_type(tailrace, worker):
    worker.script = wire.response()
    for request in (
        wire.get("/v1/completions"),
        wire.request_head("OPTIONS", CHAT),
        wire.post(CHAT, b"", content_type=None),
        wire.post("/v1/responses/resp_1/cancel", b"", content_type=None),
        wire.post("/v1/audio/transcriptions", b"a=1", content_type=FORM),
        wire.post("/v1/files", b"raw", content_type=None),
    ):
        assert (await tailrace.fetch(request)).status == 200, request


@pytest.mark.parametrize("content_type", [None, FORM])
async def test_the_check_can_be_turned_off(start, content_type):
    tailrace = await start(CONTENT_TYPE="pass")
    call, _ = await tailrace.relay(wire.post(CHAT, content_type=content_type), wire.response())
    assert (call.header("Content-Type"), call.body) == (content_type, b"{}")
