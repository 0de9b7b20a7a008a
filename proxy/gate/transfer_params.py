"""Finds a client's own `kv_transfer_params` that would make the worker dial a host, or wait for one."""

import json
import re
from typing import Any, NamedTuple

MAX_SEPARATORS = 1_000_000
_KEY = "kv_transfer_params"
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[1-9a-fA-F]|7[0-9aA])")
_NAMES_A_HOST = re.compile(r"remote_\w{0,32}(?:host|addr|url|ip)")


class _Object(NamedTuple):
    """What is kept of a JSON object."""

    is_remote: bool
    has_malformed_params: bool


def might_name_remote_host(body: bytearray) -> bool:
    """Quick, and false for nearly every body. A NUL is UTF-16 or UTF-32, which the worker reads too."""
    return _KEY.encode() in body or 0 in body[:8] or bool(_ESCAPED_LETTER.search(body))


def _asks_for_remote(key: str, value: Any) -> bool:
    # Without a host, do_remote_prefill reaches an assertion in vLLM's scheduler.
    if key == "do_remote_prefill":
        return bool(value)
    return bool(_NAMES_A_HOST.match(key)) and value not in (None, "")


def names_remote_host(body: bytearray) -> bool:
    """Parses as the worker does, so no spelling can differ between us. Slow: run it in a thread."""
    if sum(map(body.count, b",[")) > MAX_SEPARATORS:
        return True  # parsing it would take memory that no budget counts
    found = False

    def inspect(pairs: list[tuple[str, Any]]) -> _Object:
        nonlocal found
        malformed = False
        for key, value in pairs:
            if key == _KEY and isinstance(value, _Object):
                found |= value.is_remote
            elif key == _KEY and value is not None:
                malformed = True
                found |= isinstance(value, str) and bool(_NAMES_A_HOST.search(value))
            elif key == "vllm_xargs" and isinstance(value, _Object):
                # vLLM hands these to its scheduler unchecked, which takes the parameters for an object.
                found |= value.has_malformed_params
        return _Object(any(_asks_for_remote(key, value) for key, value in pairs), malformed)

    try:
        # The worker's limit on an integer's digits may be higher than ours.
        json.loads(body, object_pairs_hook=inspect, parse_int=float)
    except RecursionError:
        return True  # and its stack may be deeper
    except ValueError:
        # Not JSON, so perhaps a form with such a field.
        return found or (_KEY.encode() in body and b"remote_" in body)
    return found
