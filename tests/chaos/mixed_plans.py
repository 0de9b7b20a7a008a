"""Plans for a mix of features. Those change the request, so each answer is drawn when a worker has it."""

import json
import random
import re
from dataclasses import dataclass, field

from tests.chaos import plans
from tests.chaos.plans import COMPLETED, CUT, NO_ANSWER, WORKERS_OWN, Plan, stop_midway
from tests.prefill.phases import HEADER
from tests.support import wire
from tests.support.dialects import COMPLETIONS, RESPONSES
from tests.support.engine import json_response
from tests.support.recovering import USAGE, sampled
from tests.support.streams import CHAT, EVENTS_BY_PATH, MODEL, WORDS, request_body

OPTIONS = [{}, {}, USAGE, {"max_tokens": 12, **USAGE}, {"stop": [" END is"], "temperature": 0, **USAGE}]
MAX_BODY = 4096
# More than a Unix socket takes, so that a client that does not read is felt.
PADDING = [b": %b\n\n" % (b"x" * 8000)] * 60
LOOP = ["Again and again. " * 10] * 40
SERVER_ERROR = json_response({"error": {"message": WORKERS_OWN, "code": 500}}, "500 Internal Server Error")
LEFT, CANCELLED = ("cancelled", "client_closed"), ("cancelled", "operator")
PREFILL_FAULTS = ("prefill_fails", "prefill_refuses", "prefill_denied")
# The verdicts of the requests that never reach the worker.
REFUSALS = {
    "bad_coding": ("rejected", "bad_request"),
    "bad_route": ("rejected", "route"),
    "not_json": ("rejected", "content_type"),
    "too_large": ("rejected", "body_too_large"),
    "endless_upload": ("rejected", "body_timeout"),
}
ONLY_OVER_HTTP = {*REFUSALS, *PREFILL_FAULTS, "stall", "leave_at_the_end"}
_AFTER_A_CHUNK = re.compile(rb"(?<=\n\n\r\n)|(?<=\r\n\r\n)")


@dataclass
class MixedPlan(Plan):
    """`fault` befalls the first attempt, and `second_fault` any other."""

    second_fault: str = "none"
    fields: dict = field(default_factory=dict)
    headers: list = field(default_factory=list)
    features: frozenset = field(default=frozenset(), repr=False)
    seed: float = 0.0
    whatever_the_worker_does: set = field(default_factory=set)
    """The verdicts that its client or an operator may bring about."""
    last_words: bytes = field(default=SERVER_ERROR, repr=False)

    @property
    def asked(self):
        """It is its own, or it would be tried for a crash that an earlier plan was in."""
        own = {"max_tokens": 100 + int(self.request_id.replace("-", "00"))}
        if self.path == COMPLETIONS:
            return {"model": MODEL, "prompt": "Go<assistant>"} | own | self.fields
        return json.loads(request_body(self.path)) | own | self.fields

    @property
    def request(self):
        asked = self.asked | ({"user": "x" * MAX_BODY} if self.fault == "too_large" else {})
        headers = [("X-Request-Id", self.request_id), *self.headers]
        if self.fault == "bad_coding":
            return (
                wire.request_head(
                    "POST", self.path, [*headers, wire.JSON, ("Transfer-Encoding", "gzip, chunked")]
                )
                + wire.LAST_CHUNK
            )
        return wire.post(
            "/sleep" if self.fault == "bad_route" else self.path,
            json.dumps(asked).encode(),
            headers,
            content_type="text/plain" if self.fault == "not_json" else "application/json",
        )

    @property
    def words(self):
        """The answer's, unless the engine makes it."""
        is_engines = self.path in (CHAT, COMPLETIONS) or ("plugin" in self.features and self.stream)
        return LOOP if self.fault == "loop" else None if is_engines else WORDS

    @property
    def last_event(self):
        """Or a part that no other event has."""
        return (
            b'"total_tokens"'
            if self.path == RESPONSES and not self.words
            else EVENTS_BY_PATH[self.path]()[-1]
        )

    @property
    def before_finish(self):
        """The engine gives the finish reason with the last text, and may send the usage after it."""
        finishes = (at for at, payload in enumerate(self.payloads) if b'"finish_reason": "' in payload)
        return next(finishes, super().before_finish) if self.stream else super().before_finish

    def prepare(self, engine, call, *, is_first):
        rng = random.Random(f"{self.seed}-{is_first}")
        self.status, self.worker_closes = 200, False
        self.stream = json.loads(call.body)["stream"]  # gRPC asks for a stream in any case
        self.chunked = self.stream or rng.random() < 0.2
        self.more_headers, engine.chance = engine.headers_for(call), rng
        self.payloads = self._draw_payloads(rng, engine, call)
        sent, *expected = FAULTS[self.fault if is_first else self.second_fault](rng, self)
        # Only whole chunks take the fast path.
        self.writes = _AFTER_A_CHUNK.split(sent) if rng.random() < 0.5 else plans.split(rng, sent)
        self.writes = list(filter(None, self.writes))
        self.expected = set(expected)
        if not is_first and expected != [COMPLETED]:
            # The client may have the first attempt's head, and a peer reports a cut as an error of its own.
            self.expected |= {CUT, *DIED} if "peer" in self.features else {CUT}

    def _draw_payloads(self, rng, engine, call):
        if not self.stream and self.words:
            return plans.split(rng, plans.plain_answer(self.path, "".join(self.words)))
        if not self.stream:
            return plans.split(rng, engine.answer_to(call).partition(b"\r\n\r\n")[2])
        events = EVENTS_BY_PATH[self.path](self.words) if self.words else engine.events_for(call)
        if self.fault == "stall" or (self.outlasts_outage and not self.leaves and self.protocol == "http"):
            at = rng.randrange(len(events) - 1)
            events[at:at] = PADDING
        return events


def draw(rng, request_id, fault, features, prefillers, has_outage):
    """`prefillers` are the address that PREFILL_ALLOW would list, and one that it would not."""
    over_grpc = "grpc" in features and fault not in ONLY_OVER_HTTP and rng.random() < 0.25
    paths = [CHAT, COMPLETIONS] * (0 if "sampled" in features else 3) + (
        [] if fault in (*PREFILL_FAULTS, "loop") else list(EVENTS_BY_PATH)
    )
    path = COMPLETIONS if over_grpc else rng.choice(paths)
    stream = fault in (*plans.NEEDS_A_STREAM, "stall", "loop") or rng.random() < 0.75
    plan = MixedPlan(request_id, fault, path, stream, "1.1", rng.uniform(0, 0.03), rng.random() < 0.5)
    plan.features, plan.seed, plan.fields = features, rng.random(), {"stream": stream}
    plan.second_fault = rng.choice(["none"] * 6 + ["cut", "worker_error"])
    plan.headers = [("X-Caller", rng.choice(["chat", "batch", "stranger"]))]
    if "sampled" in features and stream:
        plan.fields |= sampled(path) | ({"n": rng.choice([1, 1, 2])} if path in (CHAT, COMPLETIONS) else {})
    elif path in (CHAT, COMPLETIONS) and not plan.words:
        plan.fields |= rng.choice(OPTIONS)
    if over_grpc:
        plan.protocol = "grpc"
        plan.fields.pop("stream_options", None)
    elif path in (CHAT, COMPLETIONS):
        if rng.random() < 0.05 and not plan.words:
            plan.fields["echo"] = True
        if fault in PREFILL_FAULTS or rng.random() < 0.4:
            plan.headers.append((HEADER, prefillers[fault == "prefill_denied"]))
    if has_outage:
        _draw_timing(rng, plan)
    if plan.leaves or fault == "leave":
        plan.whatever_the_worker_does.add(LEFT)
    if fault.startswith("cancel"):
        plan.whatever_the_worker_does.add(CANCELLED)
    plan.expected = _verdicts_without_the_worker(plan)
    return plan


def _draw_timing(rng, plan):
    if plan.fault in LOSSES or plan.fault == "none":
        plan.leaves, plan.outlasts_outage = rng.choice(
            [(False, False)] * 9 + [(False, True), (False, True), (True, False), (True, True)]
        )
    if plan.fault not in (*LOSSES, "crowding"):
        plan.comes_late = plan.fault.startswith("during_") or rng.random() < 0.3


def _verdicts_without_the_worker(plan):
    if plan.fault in REFUSALS:
        return {REFUSALS[plan.fault]}
    if "prefill" not in plan.features:
        return set()
    return {
        "prefill_fails": set() if "prefill_fallback" in plan.features else {("failed", "prefill_failed")},
        "prefill_refuses": {("http_error", "worker_4xx")},
        "prefill_denied": {("rejected", "prefill_denied")},
    }.get(plan.fault, set())


def lose(*expected, with_last_words=False):
    """The worker sends any part, up to the last event, and waits for the outage."""

    def fault(rng, plan):
        count = rng.randint(0, len(plan.payloads) - (not plan.stream))
        sent = plan.up_to(count)
        if with_last_words and plan.stream and rng.random() < 0.9:
            plan.last_words = wire.chunked(plans.error_events(plan.path, 500))
        elif with_last_words:
            sent = b""
        elif rng.random() < 0.4:
            sent = sent[: rng.randint(0, len(sent))]
        has_last_event = plan.stream and len(sent) >= len(plan.up_to(None)) - len(b"\r\n")
        return sent, *([COMPLETED] if has_last_event else expected)

    return fault


def garbage_event(rng, plan):
    """gRPC has no way to pass it on."""
    sent, verdict = plans.garbage_event(rng, plan)
    return sent, NO_ANSWER if plan.protocol == "grpc" else verdict


def loop(rng, plan):
    if "stop_loops" in plan.features:
        return plan.up_to(plan.before_finish), ("cancelled", "output_loop")
    return plan.whole, COMPLETED


def worker_error(rng, plan):
    if plan.stream:
        return plans.inband_error(rng, plan)
    return SERVER_ERROR, ("http_error", "worker_5xx")


DIED = (("failed", "inband_error"), ("http_error", "worker_5xx"))
LOSSES = {
    "crash": lose(CUT, NO_ANSWER),
    "sickness": lose(CUT, NO_ANSWER),
    "death": lose(*DIED, with_last_words=True),
    "blip": lose(*DIED, with_last_words=True),
    "hang": lose(("timed_out", "worker_hung")),
    "restart": lose(("cancelled", "shutdown")),
    "drain": lose(("cancelled", "shutdown")),
}
FAULTS = {
    **plans.FAULTS,
    **LOSSES,
    **dict.fromkeys(PREFILL_FAULTS, plans.FAULTS["none"]),
    "during_crash": plans.FAULTS["none"],
    "during_drain": plans.FAULTS["none"],
    "during_crowding": plans.FAULTS["none"],
    "garbage_event": garbage_event,
    "loop": loop,
    "worker_error": worker_error,
    "too_long": stop_midway(("timed_out", "max_duration")),
    "crowding": stop_midway(CANCELLED),
}
