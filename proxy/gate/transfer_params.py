"""Finds a client's own `kv_transfer_params` that would make the worker dial a host."""

import json
import re
from typing import Any

_KEY = "kv_transfer_params"
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_NAMES_A_HOST = re.compile(r"remote_\w*(?:host|addr|url|ip)")


def might_name_remote_host(body: bytearray) -> bool:
    """Quick, and false for nearly every body. A NUL is UTF-16 or UTF-32, which the worker reads too."""
    return _KEY.encode() in body or 0 in body[:8] or (b"\\u00" in body and bool(_ESCAPED_LETTER.search(body)))


def names_remote_host(body: bytearray) -> bool:
    """Parses as the worker does, so no spelling can differ between us. Slow: run it in a thread."""
    found = False

    def inspect(pairs: list[tuple[str, Any]]) -> bool:
        """Each object is replaced by whether it names a host, so that none is kept."""
        nonlocal found
        for key, value in pairs:
            if key == _KEY:
                found |= value is True or (isinstance(value, str) and bool(_NAMES_A_HOST.search(value)))
        return any(_NAMES_A_HOST.match(key) and value not in (None, "") for key, value in pairs)

    try:
        json.loads(body, object_pairs_hook=inspect)
    except RecursionError:
        return True  # the worker's stack may be deeper than ours
    except ValueError:
        # Not JSON, so perhaps a form with such a field.
        return found or (_KEY.encode() in body and b"remote_" in body)
    return found
