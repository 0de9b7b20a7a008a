"""Fuzz target: the shortcuts for chunks and heads, against h11 alone.

An input is a byte that picks the request, and the worker's bytes. A `|` in those ends a read.
"""

from tests.fuzz.splits import at_random, rng_for
from tests.support.recorder import CHUNKED_HEAD as HEAD
from tests.support.recorder import by_attempt, by_h11

# Too short for the limits on a head's size and on interim heads, which are ours and not h11's.
MAX_INPUT_BYTES = 1200
REQUESTS = [("POST", False), ("GET", False), ("HEAD", False), ("GET", True)]
TOKENS = [b"|", b"\r\n", b"\r\n\r\n", b"\n\n", b"0\r\n\r\n", b"1\r\nx\r\n", b";a=b", b"content-length: 3\r\n"]
SEEDS = [
    b"\0" + HEAD + b"|1\r\na\r\n|2\r\nbc\r\n|10\r\n0123456789abcdef\r\n|0\r\n\r\n",
    b"\0" + HEAD + b"A\r\n01|1\r\nx\r\n|89\r\n1|\r|\na\r|\n|0\r\n|\r\n",
    b"\0" + HEAD + b"|1;a=b\r\na\r\n|01\r\nb\r\n|0\r\nx-sum: 1\r\n\r\n",
    b"\0" + HEAD + b"|1\r\na\r\n|1\r\nbXY|0\r\n\r\n",
    b"\0" + HEAD + b"|7\r\nab|0\r\n\r\n|\r\n",
    b"\0" + HEAD.replace(b"\r\n", b"\n") + b"1\r\na\r\n|0\r\n\r\n",
    b"\0HTTP/1.1 100 Continue\r\n\r\n|" + HEAD + b"1\r\na\r\n0\r\n\r\n",
    b"\0HTTP/1.1 200 OK\r\nx: chunked\r\ncontent-length: 6\r\n\r\n|1\r\na\r\n",
    b"\0" + HEAD.replace(b"200", b"204") + b"|1\r\na\r\n",
    b"\1HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n|1\r\na\r\n",
    b"\0HTTP/1.1 200 OK\r\ncontent-length: 4\r\ncontent-type: application/json\r\n\r\nab|cdef",
    b"\2" + HEAD + b"|1\r\na\r\n",
    b"\3HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\n\r\nab|1\r\na\r\n",
]


def check(data):
    if not data:
        return
    request, reads = REQUESTS[data[0] % len(REQUESTS)], data[1:].split(b"|")
    whole = b"".join(reads)
    expected = by_h11(whole, *request)
    for split in ([whole], at_random(whole, rng_for(data)), reads):
        received = by_attempt(split, *request)
        assert received == expected, f"{split} gave {received}, but h11 gives {expected}"
