"""A request that asks for a hand-off, and each worker's answer."""

import json

from tests.support import wire
from tests.support.streams import CHAT, chat_events, request_body

HEADER = "X-Prefiller-Host-Port"
PARAMS = {
    "do_remote_prefill": True,
    "remote_block_ids": [[1, 2]],
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "unknown": 2**70,
}
BODY = request_body()
TEXT = b"".join(chat_events())
ANSWER = wire.STREAM_HEAD + wire.chunked(chat_events())


def reply(status="200 OK", **fields):
    return wire.response(json.dumps(fields, indent=1).encode(), status=status)


PREFILLED = reply(kv_transfer_params=PARAMS, error=None, choices=[{"finish_reason": "length"}])


def address_of(fake):
    return fake.url.removeprefix("http://")


def via(fake, body=BODY, path=CHAT, headers=()):
    return wire.post(path, body, [(HEADER, address_of(fake)), *headers])


async def counts(tailrace):
    names = ("handoffs", "failures", "fallbacks")
    return [await tailrace.metric(f"tailrace_prefill_{name}_total") for name in names]
