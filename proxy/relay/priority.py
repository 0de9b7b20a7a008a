"""The priority that the worker is told. A client may ask for a worse one than its own, never a better."""

from contextlib import suppress

import msgspec

from proxy.relay import headers
from proxy.relay.fields import read_fields
from proxy.relay.request import Request
from proxy.relay.worker_request import WorkerRequest

_HEADER = b"X-Vllm-Priority"
_WORST = 2**31 - 1  # vLLM refuses more


def set_priority(request: Request, for_worker: WorkerRequest, configured: int) -> None:
    """It goes in the header alone. Old versions ignore that, but can refuse a priority in the body."""
    body = request.body
    asked = in_body = for_worker.read(request.exchange, body.data).priority
    with suppress(ValueError):
        asked = int(headers.value_of(for_worker.headers, _HEADER.lower()) or b"")
    priority = configured if asked is None else min(max(configured, asked), _WORST)
    for_worker.replace_headers([(_HEADER, b"%d" % priority)], _HEADER.lower())
    # Old versions and the embedding routes read only the body, where all others have the default of 0.
    if in_body is not None and in_body < min(configured, 0) and (fields := read_fields(body.data)):
        body.swap(msgspec.json.encode({name: value for name, value in fields.items() if name != "priority"}))
