"""tailrace's own errors, in the shapes that the official clients raise on."""

import msgspec

from proxy.exchange import Ending


def _error(ending: Ending) -> dict[str, object]:
    kind = "invalid_request_error" if ending.status < 500 else "server_error"
    return {"message": ending.message, "type": kind, "param": None, "code": ending.reason}


def error_body(ending: Ending) -> bytes:
    return msgspec.json.encode({"error": _error(ending)})


def error_event(ending: Ending, route: str) -> bytes:
    error = _error(ending)
    if route == "/v1/messages":
        event: dict[str, object] = {"type": "error", "error": error | {"type": "api_error"}}
    elif route == "/v1/responses":
        # The API puts the fields at the top, but openai-python raises only on an `error` key.
        event = error | {"type": "error", "error": error}
    else:
        return b"data: %b\n\n" % error_body(ending)
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)
