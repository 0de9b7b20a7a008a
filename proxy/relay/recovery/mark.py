"""The header by which one tailrace tells another that a request is a second attempt. No I/O.

Any client can send it, so it earns no privilege: such a request is not held or recovered, and is counted.

On a request it names the sender, with `; continue` if the body has a `Beginning` in `TEXT_FIELD`.
On the answer it has the three numbers of the seam, and says that this tailrace has counted the tokens.
"""

import re

import msgspec

from proxy.relay.recovery.proof import Seam
from proxy.relay.recovery.weights import Weights
from proxy.relay.response_head import Head

HEADER = "X-Tailrace-Recovery"
TEXT_FIELD = "tailrace_continue_from"
_CONTINUE = "; continue"
_SEAM_LINE = re.compile(rb"(?<=\n)%b: (\d{1,9}) (\d{1,9}) (\d{1,9})\r\n" % HEADER.encode(), re.IGNORECASE)


class Beginning(msgspec.Struct):
    """The text to go on from, and the model that made it."""

    text: str
    weights: Weights


def for_request(sender: str, *, has_text: bool) -> tuple[bytes, bytes]:
    return HEADER.encode(), (sender + _CONTINUE if has_text else sender).encode()


def sender_of(mark: str) -> str:
    return mark.removesuffix(_CONTINUE)


def has_text(mark: str) -> bool:
    return mark.endswith(_CONTINUE)


def add_to(head: Head, seam: Seam) -> Head:
    return msgspec.structs.replace(head, lines=head.lines + b"%b: %d %d %d\r\n" % (HEADER.encode(), *seam))


def take_from(head: Head) -> tuple[Head, Seam | None]:
    found = _SEAM_LINE.search(head.lines)
    if found is None:
        return head, None
    return msgspec.structs.replace(head, lines=_SEAM_LINE.sub(b"", head.lines)), Seam(
        *map(int, found.groups())
    )
