"""Finds a request by an id as people paste it."""

import re
from contextlib import suppress

from proxy.console.arguments import BAD_USAGE, CommandError
from proxy.console.instance import Instance
from proxy.exchange import JsonObject

_MAX_CHARACTERS = 512
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_LABEL = re.compile(rf"^[{_QUOTES}]?(?:x-request-id|request_id|response_id|id)[{_QUOTES}]?\s*[:=]", re.I)


def checked(text: str, what: str) -> str:
    """A URL would drop bytes that are not UTF-8, and so name something else."""
    if len(text) <= _MAX_CHARACTERS:
        with suppress(UnicodeError):
            return text.encode(errors="surrogateescape").decode()  # the C locale leaves UTF-8 undecoded
    raise CommandError(f"This {what} is too long, or is not UTF-8. Copy it again.", status=BAD_USAGE)


def readings_of(pasted: str) -> list[str]:
    """As it is first, since quotes and commas can be part of an id."""
    written = checked(pasted, "id").strip()
    bare = _LABEL.sub("", written).strip().removesuffix(",").strip(_QUOTES).strip()
    if not written:
        raise CommandError(
            "The id is empty. Give a request's, from its X-Request-Id header, or an answer's.",
            status=BAD_USAGE,
        )
    return [written, bare] if bare and bare != written else [written]


async def look_up(instance: Instance, readings: list[str]) -> tuple[str, JsonObject]:
    """The first reading that names a request, or else the last, with the instance's answer."""
    for wanted in readings:
        if (found := await instance.find(wanted))["requests"]:
            break
    return wanted, found
