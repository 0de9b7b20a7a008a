"""Clients that ask without a break and never retry, and what each of their requests got."""

import contextlib
import itertools
import json
import random
import threading
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException

from tests.support.waiting import eventually

PATIENCE_S = 45
CLIENTS = 6
_KEEP_ALIVE_S = 3  # the official SDKs reuse a connection for 5 s, and a busy machine adds to ours
_PACE_S = 0.02


@dataclass
class Call:
    """`verdict` is "completed", "refused", "unanswered", "cut", or the code of tailrace's error."""

    request_id: str
    tokens: int
    stream: bool
    began_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    status: int | None = None
    body: bytes = b""
    verdict: str | None = None

    def text(self):
        if not self.stream:
            return json.loads(self.body)["choices"][0]["text"]
        events = [json.loads(line[6:]) for line in self.body.splitlines() if line.startswith(b"data: {")]
        return "".join(choice["text"] for event in events for choice in event.get("choices", ()))

    def is_whole(self):
        has_its_end = not self.stream or self.body.endswith(b"data: [DONE]\n\n")
        return has_its_end and self.text() == "".join(f" t{index}" for index in range(self.tokens))


class Crowd:
    """Half of the clients keep their connections alive. The first has streams that outlast a reload."""

    def __init__(self, address, seed):
        self.calls = []
        self._address = address
        self._seed = seed
        self._changed = threading.Condition()
        self._pauses = 0
        self._is_over = False
        self._threads = [threading.Thread(target=self._ask_on, args=[n]) for n in range(CLIENTS)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.disperse()

    def disperse(self):
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    @contextlib.contextmanager
    def paused(self):
        """No request is open inside the block, but kept-alive connections are."""
        with self._changed:
            self._pauses += 1
        try:
            eventually(lambda: all(call.ended_at for call in self.calls), PATIENCE_S + 5)
            yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    def is_served_since(self, then):
        return any(call.began_at > then and call.verdict == "completed" for call in self.calls)

    def _ask_on(self, client):
        rng, used_at = random.Random(f"{self._seed}-{client}"), 0
        with contextlib.closing(HTTPConnection(self._address, timeout=PATIENCE_S)) as connection:
            for number in itertools.count():
                tokens, stream = (rng.randint(1, 4), rng.random() < 0.5) if client else (50, True)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_over or not self._pauses)
                    if self._is_over:
                        return
                    self.calls.append(call := Call(f"{client}-{number}", tokens, stream))
                if client % 2 or call.began_at - used_at > _KEEP_ALIVE_S:
                    connection.close()
                call.verdict = _ask(connection, call)
                used_at = call.ended_at = time.monotonic()
                time.sleep(rng.uniform(0, 0.02 if call.verdict == "completed" else 0.1))


def _ask(connection, call):
    asked = {"prompt": "Hi", "max_tokens": call.tokens, "stream": call.stream, "pace": _PACE_S}
    headers = {"Content-Type": "application/json", "X-Request-Id": call.request_id}
    try:
        connection.request("POST", "/v1/completions", json.dumps(asked).encode(), headers)
        with connection.getresponse() as answer:
            call.status = answer.status
            while piece := answer.read1():
                call.body += piece
            if answer.length:
                raise HTTPException("the body is short")
    except (OSError, HTTPException) as error:
        connection.close()
        if isinstance(error, TimeoutError | ConnectionRefusedError):
            return "stuck" if isinstance(error, TimeoutError) else "refused"
        return "cut" if call.status else "unanswered"
    if call.status == 200:
        return "completed" if call.is_whole() else "cut, but looks complete"
    return json.loads(call.body)["error"]["code"]
