"""Draws one request and what goes wrong with it. All the randomness is here, so a seed fixes every byte."""

import json
from dataclasses import dataclass, field

from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, MODEL, event, request_body, typed_event

COMPLETED = ("completed", None)
NO_ANSWER = ("failed", "upstream_closed")
CUT = ("truncated", "upstream_closed")
NOT_READY = ("rejected", "not_ready")
ERROR_STATUSES = {400: "worker_4xx", 404: "worker_4xx", 429: "worker_overloaded", 500: "worker_5xx"}
ERROR_STATUSES[503] = "worker_overloaded"
WORKERS_OWN = "the worker's own words"
NEEDS_A_STREAM = {"garbage_event", "inband_error", "unfinished", "silence", "no_head", "leave_at_the_end"}


@dataclass
class Plan:
    request_id: str
    fault: str
    path: str
    stream: bool
    version: str
    delay_s: float
    by_reset: bool
    status: int = 200
    worker_closes: bool = False
    expected: set = field(default_factory=set)
    payloads: list = field(default_factory=list, repr=False)
    """The body that the worker has in mind, of which it may send only a part."""
    good_answer: bytes = field(default=b"", repr=False)
    writes: list = field(default_factory=list, repr=False)
    chunked: bool = True
    more_headers: list = field(default_factory=list, repr=False)
    """The answer's."""
    protocol: str = "http"
    comes_late: bool = False
    """It is sent once the outage has begun."""
    leaves: bool = False
    """Its client leaves during the outage, or after it."""
    outlasts_outage: bool = False
    """Its client neither reads nor leaves until the outage is over."""

    def prepare(self, engine, call, *, is_first):
        """The request has reached a worker. This plan's `writes` do not depend on what was asked there."""

    @property
    def request(self):
        body = request_body(self.path, f"Say {self.request_id}", stream=self.stream)
        return wire.post(self.path, body, [("X-Request-Id", self.request_id)], self.version)

    @property
    def uploads_slowly(self):
        return self.fault in ("pause", "endless_upload")

    @property
    def last_event(self):
        return self.payloads[-1]

    @property
    def head(self):
        framing = wire.CHUNKED if self.chunked else ("Content-Length", sum(map(len, self.payloads)))
        kind = wire.SSE if self.stream and self.status == 200 else wire.JSON
        return wire.response_head([kind, framing, *self.more_headers], f"{self.status} Status")

    def up_to(self, count):
        return self.head + b"".join(map(wire.chunk if self.chunked else bytes, self.payloads[:count]))

    @property
    def whole(self):
        return self.up_to(None) + (wire.LAST_CHUNK if self.chunked else b"")

    @property
    def before_finish(self):
        """How many payloads can be sent with the answer still unfinished."""
        return len(self.payloads) - (2 if self.stream and self.path != "/v1/responses" else 1)


def draw(rng, request_id, fault):
    path = rng.choice(list(EVENTS_BY_PATH))
    stream = fault in NEEDS_A_STREAM or rng.random() < 0.65
    version = rng.choice(["1.1", "1.1", "1.0"])
    plan = Plan(request_id, fault, path, stream, version, rng.uniform(0, 0.03), rng.random() < 0.5)
    plan.comes_late = fault.startswith("during_")
    words = rng.choices([" water", " ροή", " 🌊", " error", " [DONE]", "\n\n"], k=rng.randint(1, 12))
    if fault == "stall":
        # More than the kernel's buffers take.
        words = ["x" * 60_000] * 24
    if stream:
        plan.payloads = EVENTS_BY_PATH[path](words)
    else:
        plan.payloads, plan.chunked = split(rng, plain_answer(path, "".join(words))), rng.random() < 0.3
    plan.good_answer = b"".join(plan.payloads)
    sent, *expected = FAULTS[fault](rng, plan)
    plan.writes, plan.expected = split(rng, sent), set(expected)
    return plan


def split(rng, data):
    places = sorted(rng.sample(range(1, len(data)), min(rng.randint(1, 8), len(data) - 1))) if data else []
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


def plain_answer(path, text):
    if path == "/v1/responses":
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        fields = {"object": "response", "status": "completed", "output": [item]}
    elif path == "/v1/messages":
        fields = {"type": "message", "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
    else:
        output = {"message": {"role": "assistant", "content": text}} if path == CHAT else {"text": text}
        fields = {"choices": [{"index": 0, "finish_reason": "stop", **output}]}
    return json.dumps({"id": "answer-1", "model": MODEL, **fields}, ensure_ascii=False).encode()


def noise(rng):
    return b"?" + rng.randbytes(rng.randint(1, 200)).translate(None, b"\r\n")


def cut(rng, plan):
    plan.worker_closes = True
    whole, head = plan.whole, len(plan.head)
    # The edges are few among all the bytes, so they get draws of their own.
    size = rng.choice(
        [rng.randrange(len(whole))] * 3 + [head - rng.randint(0, 2), len(whole) - rng.randint(1, 12)]
    )
    if size < head:
        return whole[:size], NO_ANSWER
    has_terminal_event = plan.stream and size >= len(plan.up_to(None)) - len(b"\r\n")
    return whole[:size], COMPLETED if has_terminal_event else CUT


def garbage_head(rng, plan):
    return noise(rng) + b"\r\n\r\n", NO_ANSWER


def garbage_framing(rng, plan):
    plan.chunked = True
    return plan.up_to(rng.randint(0, plan.before_finish)) + noise(rng) + b"\r\n", CUT


def garbage_event(rng, plan):
    plan.payloads.insert(rng.randint(1, plan.before_finish), b"data: %b\n\n" % noise(rng))
    plan.good_answer = b"".join(plan.payloads)
    return plan.whole, COMPLETED


def error_events(path, code):
    error = {"message": WORKERS_OWN, "type": "SomeError", "code": code}
    has_done = EVENTS_BY_PATH[path]()[-1] == DONE
    return [event({"error": error}), DONE] if has_done else [typed_event("error", error=error)]


def inband_error(rng, plan):
    code = rng.choice([400, 500])
    plan.payloads = plan.payloads[: rng.randint(0, plan.before_finish)] + error_events(plan.path, code)
    plan.worker_closes = rng.random() < 0.3
    sent = plan.up_to(None) if plan.worker_closes else plan.whole
    return sent, ("failed", "inband_4xx" if code == 400 else "inband_error")


def unfinished(rng, plan):
    done = [DONE] if plan.payloads[-1] == DONE and rng.random() < 0.5 else []
    plan.payloads = plan.payloads[: rng.randint(0, plan.before_finish)] + done
    return plan.whole, ("truncated", "unfinished")


def error_status(rng, plan):
    plan.status = rng.choice(list(ERROR_STATUSES))
    plan.payloads = [json.dumps({"error": {"message": WORKERS_OWN, "code": plan.status}}).encode()]
    return plan.whole, ("http_error", ERROR_STATUSES[plan.status])


def stop_midway(*expected, after_head=False):
    """The worker sends a part and waits for something else to end the request."""

    def fault(rng, plan):
        sent = plan.up_to(rng.randint(0, plan.before_finish))
        if rng.random() < 0.4:
            sent = sent[: rng.randint(len(plan.head) if after_head else 0, len(sent))]
        return sent, *expected

    return fault


EVERYDAY = [
    *["cut"] * 5,
    *("garbage_head", "garbage_framing", "garbage_event", "inband_error", "unfinished", "error_status"),
    *("leave", "leave_at_the_end", "cancel", "cancel_in_a_race"),
]
FAULTS = {
    "none": lambda _, plan: (plan.whole, COMPLETED),
    "cut": cut,
    "garbage_head": garbage_head,
    "garbage_framing": garbage_framing,
    "garbage_event": garbage_event,
    "inband_error": inband_error,
    "unfinished": unfinished,
    "error_status": error_status,
    "leave": stop_midway(("cancelled", "client_closed")),
    "leave_at_the_end": lambda _, plan: (plan.up_to(None), COMPLETED),
    "cancel": stop_midway(("cancelled", "operator")),
    "cancel_in_a_race": lambda _, plan: (plan.whole, COMPLETED, ("cancelled", "operator")),
    "silence": stop_midway(("timed_out", "worker_silent"), after_head=True),
    "no_head": lambda rng, plan: (plan.head[: rng.randrange(len(plan.head))], ("timed_out", "worker_silent")),
    "stall": lambda _, plan: (plan.whole[:-20], ("timed_out", "client_stall")),
    "hang": stop_midway(("timed_out", "worker_hung")),
    "drain": stop_midway(("cancelled", "shutdown")),
    "crash": stop_midway(CUT, NO_ANSWER),
    "hung_rank": stop_midway(("timed_out", "worker_hung")),
    "sickness": stop_midway(CUT, NO_ANSWER),
    "pause": lambda _, plan: (plan.whole, COMPLETED),
    "during_brief_crash": lambda _, plan: (plan.whole, COMPLETED),
    "during_sickness": lambda _, plan: (plan.whole, NOT_READY),
    "during_hang": lambda _, plan: (plan.whole, NOT_READY),
    "during_drain": lambda _, plan: (plan.whole, ("rejected", "draining")),
    "during_crash": lambda _, plan: (plan.whole, NOT_READY),
}
