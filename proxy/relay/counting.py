"""COUNT_TOKENS: asks the worker for usage on every stream, and hides it from clients that did not ask."""

import re
from time import monotonic

import msgspec
import structlog

from proxy.exchange import Exchange
from proxy.gate.routes import ENGINE_ROUTES
from proxy.observe.asked import DIALECT_BY_ROUTE, Asked, read_flag
from proxy.observe.decoding import NULL
from proxy.observe.document import read_fields
from proxy.relay.attempt import Attempt
from proxy.relay.body import JsonBody, as_raw
from proxy.relay.framing import Head
from proxy.relay.meter import Meter
from proxy.relay.response import Response
from proxy.settings import PREFIX
from proxy.worker.table import Worker

log = structlog.get_logger()

# From the most that can be asked to nothing. Only the first also counts a stream that is cut short.
_LEVELS = (("include_usage", "continuous_usage_stats"), ("include_usage",), ())
_RETRY_S = 300
_MAX_OPTIONS_BYTES = 16 * 1024
_BLAMES_OPTIONS = re.compile(rb"(?i)stream_options|_usage|unknown field|unrecognized|extra (?:field|input)")
_BLAMES_PROMPT = re.compile(rb"(?i)context|prompt|token|messages|temperature")
_LENGTH_LINE = re.compile(rb"(?im)^content-length:.*\n")
_COUNTED_ROUTES = frozenset({*ENGINE_ROUTES, *DIALECT_BY_ROUTE, "/invocations"})


def lacks_count(exchange: Exchange) -> bool:
    """Whether its tokens are missing from the counters. This holds with COUNT_TOKENS off too."""
    if exchange.method != "POST" or exchange.route not in _COUNTED_ROUTES:
        return False
    if exchange.outcome == "http_error" and exchange.reason != "worker_5xx":
        return False
    # A Messages stream opens with a usage, which says nothing of what was made before a cut.
    is_partial = exchange.route == "/v1/messages" and exchange.outcome != "completed"
    is_partial &= not exchange.is_counted_by_ids
    return exchange.input_tokens is None or exchange.output_tokens is None or is_partial


class UsageOptions:
    """Learns which of the options the worker takes."""

    def __init__(self) -> None:
        self._worker_id: int | None = None
        self._level = 0
        self._is_proven = False
        self._learned_at = 0.0

    def level_for(self, worker: Worker) -> int:
        if worker.id != self._worker_id or (self._level and monotonic() - self._learned_at > _RETRY_S):
            self._worker_id, self._level, self._is_proven = worker.id, 0, False
        return self._level

    def may_be_to_blame(self, worker: Worker, error: bytes) -> bool:
        """Sending a refused request again makes the worker read its prompt twice, so that needs a reason."""
        if any(model.owned_by == "vllm" for model in worker.listing or ()):
            return False
        return bool(_BLAMES_OPTIONS.search(error)) or not (self._is_proven or _BLAMES_PROMPT.search(error))

    def note_taken(self, level: int) -> None:
        """If it is more than is being asked, what looked like a refusal was a passing error."""
        if level < self._level or (level == self._level and not self._is_proven):
            self._level, self._is_proven, self._learned_at = level, True, monotonic()

    def note_refused(self, level: int) -> None:
        """The worker refused a request with these options, and took it without.

        Once it has taken them, one odd request must not turn the counting off for everyone.
        """
        if level == self._level and not self._is_proven:
            self._level, self._learned_at = level + 1, monotonic()
            message = f"The worker refuses an option that {PREFIX}COUNT_TOKENS adds, so less is counted."
            log.warning("usage_refused", message=message)


class Counting:
    """The count of one stream."""

    def __init__(self, known: UsageOptions, asked: Asked, response: Response) -> None:
        self._known, self._asked, self._response = known, asked, response
        self._level: int | None = None
        self.has_added_options = False
        self.meter = Meter(asked, hides_running_usage=False, hides_last_chunk=False)

    def ask(self, body: JsonBody, worker: Worker) -> bool:
        """Adds the options. Returns False for a body that is no stream's, or whose own cannot be read."""
        asked, given = self._asked, body.given("stream_options")
        if asked.dialect not in ("chat", "completions") or not read_flag(body.given("stream")):
            return False
        if (
            len(given) > _MAX_OPTIONS_BYTES
            or (options := {} if given == NULL else read_fields(bytes(given))) is None
        ):
            return False
        level = self._known.level_for(worker)
        if not all(read_flag(options.get(name, NULL)) for name in _LEVELS[level]):
            body.edits["stream_options"] = as_raw(options | dict.fromkeys(_LEVELS[level], True))
            wants_running = asked.include_usage and read_flag(options.get("continuous_usage_stats", NULL))
            self.meter = Meter(
                asked, hides_running_usage=not wants_running, hides_last_chunk=not asked.include_usage
            )
            self._level, self.has_added_options = level, True
        return True

    def stop_asking(self, body: JsonBody) -> None:
        del body.edits["stream_options"]
        self.has_added_options = False
        self.meter = Meter(self._asked, hides_running_usage=False, hides_last_chunk=False)

    async def was_refused(self, attempt: Attempt) -> bool:
        """Whether the request is to go again without the options."""
        if (head := attempt.head) is None or (worker := attempt.worker) is None:
            return False
        if head.status == 200 and self._level is not None:
            (self._known.note_taken if self.has_added_options else self._known.note_refused)(self._level)
        if head.status not in (400, 422) or not self.has_added_options:
            return False
        error = await attempt.read_whole()
        return error is not None and self._known.may_be_to_blame(worker, error[:_MAX_OPTIONS_BYTES])

    def conclude(self, exchange: Exchange) -> None:
        if totals := self.meter.totals():
            exchange.input_tokens, exchange.output_tokens = totals
            if (cached := self.meter.cached_tokens()) is not None:
                exchange.cached_tokens = cached
            if feed := self._response.feed:
                exchange.per_token_s = feed.observer.timing.per_token_s(
                    totals[1] / (self._asked.choices or 1)
                )
        elif exchange.input_tokens == 0:
            exchange.input_tokens = exchange.output_tokens = None  # the observer saw only blanks


def without_length(head: Head) -> Head:
    """Something in front of the worker has buffered the stream, which gets shorter here."""
    if head.length is None:
        return head
    return msgspec.structs.replace(head, length=None, chunked=True, lines=_LENGTH_LINE.sub(b"", head.lines))
