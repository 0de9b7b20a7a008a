"""Requests with ids of our choosing, and what the admin port then says of them."""

import json
from urllib.parse import quote

from tests.support import wire
from tests.support.streams import CHAT, chat_events, request_body

WHOLE = wire.STREAM_HEAD + wire.chunked(chat_events())
FLAWED = wire.STREAM_HEAD + wire.chunked(chat_events()[:-1])
KEY = "sk-0123456789:abcdef!"


def ask(request_id, *headers, path=CHAT, target=None, **fields):
    body = json.dumps(json.loads(request_body(path)) | fields).encode()
    return wire.post(target or path, body, [("X-Request-Id", request_id), *headers])


async def look_up(tailrace, wanted):
    return await tailrace.admin(f"/requests?id={quote(wanted, safe='')}")


async def account(tailrace, wanted):
    [found] = (await look_up(tailrace, wanted)).json()["requests"]
    return found


async def capture_of(tailrace, request_id):
    await tailrace.request_line(request_id=request_id)
    return (await account(tailrace, request_id))["capture"]


async def cut(tailrace, request, events=None):
    """The worker's connection breaks after these events."""
    _, call, response = await tailrace.begin_stream(request)
    sent = b"".join(chat_events()[:2] if events is None else events)
    call.send(wire.chunk(sent))
    await response.read_body(len(sent))
    call.close()
    return await response.read_to_end()
