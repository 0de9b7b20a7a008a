"""The priority that the worker is told. A client may ask for a worse one than its own, never a better."""

import json
import re
from contextlib import suppress

import msgspec

from proxy.gate.bodies import Body
from proxy.gate.routes import JSON_ROUTES
from proxy.relay import headers
from proxy.relay.fields import read_fields
from proxy.relay.request import Request
from proxy.relay.worker_request import WorkerRequest
from proxy.worker.launch import Model

_HEADER = b"X-Vllm-Priority"
_WORST = 2**31 - 1  # vLLM refuses more
_READ_FROM_BODY = frozenset(
    route
    for route in JSON_ROUTES
    | {
        "/v1/chat/completions/batch",
        "/v1/systemone",
        "/cohere/v2/chat",
        "/generative_scoring",
        "/inference/v1/generate",
    }
    if not re.search("tokenize|lora_adapter|messages", route)
)
_EMPTY_OBJECT = re.compile(rb"\s{0,64}\{\s{0,64}\}")
_MAX_REWRITTEN_BYTES = 1024 * 1024  # more would stall the loop


def set_priority(
    request: Request, for_worker: WorkerRequest, configured: int, listing: list[Model] | None
) -> None:
    """Messages reads only the header. Embeddings, and vLLM's older versions, read only the body."""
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
    if asked.priority is not None:
        if asked.priority != priority:
            _replace_in(body, priority)
    elif request.exchange.route in _READ_FROM_BODY:
        # Other servers refuse an unknown field, or take a higher number for a better one.
        is_vllm = all(model.owned_by in (None, "vllm") for model in listing or ())
        # A body that we cannot read may have a priority of its own.
        if (priority and is_vllm) or not asked.readable:
            _append_to(body, priority)


def _replace_in(body: Body, priority: int) -> None:
    if len(body.data) <= _MAX_REWRITTEN_BYTES and (fields := read_fields(body.data)):
        body.splice(0, len(body.data), msgspec.json.encode(fields | {"priority": priority}))
    else:
        _append_to(body, priority)


def _append_to(body: Body, priority: int) -> None:
    """Of two fields with one name, the last counts. vLLM also reads UTF-16 and UTF-32, which we do not."""
    data = body.data
    codec = json.detect_encoding(bytes(data[:4])).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if data[0] == 0xFF else "-be"
    if (end := data.rfind("}".encode(codec))) > 0 and not _EMPTY_OBJECT.match(data):
        body.splice(end, end, f',"priority":{priority}'.encode(codec))
