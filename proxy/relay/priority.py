"""The priority that the worker is told. A client may ask for a worse one than its own, never a better."""

import json
from contextlib import suppress

import msgspec

from proxy.gate.bodies import Body
from proxy.gate.routes import JSON_ROUTES
from proxy.relay import headers
from proxy.relay.fields import read_fields
from proxy.relay.request import Request
from proxy.relay.worker_request import WorkerRequest

_HEADER = b"X-Vllm-Priority"
_WORST = 2**31 - 1  # vLLM refuses more
_TAKES_JSON = JSON_ROUTES | {"/v1/chat/completions/batch", "/v1/decisions"}
_MAX_REWRITTEN_BYTES = 1024 * 1024  # more would stall the loop


def set_priority(request: Request, for_worker: WorkerRequest, configured: int) -> None:
    """It goes in the header alone. Old versions ignore that, but can refuse a priority in the body."""
    body, name = request.body, _HEADER.lower()
    asked = for_worker.read(request.exchange, body.data)
    wanted = asked.priority
    with suppress(ValueError):
        wanted = int(headers.value_of(for_worker.headers, name) or b"")
    priority = configured if wanted is None else min(max(configured, wanted), _WORST)
    for_worker.replace_headers([(_HEADER, b"%d" % priority)], name)
    # A header that Connection names is dropped on the way.
    if name in (named := headers.tokens(headers.value_of(for_worker.headers, b"connection"))):
        for_worker.replace_headers([(b"Connection", b", ".join(named - {name}))], b"connection")
    # Old versions and the embedding routes read only the body, where all others have the default of 0.
    if asked.priority is not None and asked.priority < min(configured, 0):
        _remove_from(body)
    elif not asked.readable and request.exchange.route in _TAKES_JSON:
        _overrule_in(body)


def _remove_from(body: Body) -> None:
    if len(body.data) <= _MAX_REWRITTEN_BYTES and (fields := read_fields(body.data)):
        rest = msgspec.json.encode({name: value for name, value in fields.items() if name != "priority"})
        body.splice(0, len(body.data), rest)
    else:
        _overrule_in(body)


def _overrule_in(body: Body) -> None:
    """Of two fields with one name, the last counts. vLLM also reads UTF-16 and UTF-32, which we do not."""
    data = body.data
    codec = json.detect_encoding(bytes(data[:4])).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if data[0] == 0xFF else "-be"
    if (end := data.rfind("}".encode(codec))) > 0:
        body.splice(end, end, ',"priority":0'.encode(codec))
