"""The log: its format, and the one line of each request."""

import asyncio
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec
import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from proxy.exchange import MAX_LOGGED_CHOICES, Exchange
from proxy.report.log_writer import LogWriter
from proxy.settings import Settings

log = structlog.get_logger()

_POLL_S = 0.02
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
# Nothing is broken when a request ends for one of these. Somebody asked for too much, or chose to end it.
_MERE_WARNINGS = ("worker_4xx", "inband_4xx", "worker_overloaded", "client_stall", "max_duration")
_encode = msgspec.json.Encoder(enc_hook=repr).encode


def _rounded(seconds: float | None) -> float | None:
    return seconds and int(seconds * 1e6 + 0.5) / 1e6  # `round` takes four times as long


def level_of(exchange: Exchange) -> str:
    if exchange.outcome == "completed" or exchange.reason == "client_closed":
        return "warning" if exchange.findings else "info"
    is_no_fault = exchange.outcome in ("rejected", "cancelled") or exchange.reason in _MERE_WARNINGS
    return "warning" if is_no_fault else "error"


def request_fields(exchange: Exchange) -> dict[str, object]:
    sampling = exchange.sampling or {}
    return {
        "request_id": exchange.request_id,
        "response_id": exchange.response_id,
        "protocol": exchange.protocol,
        "peer": exchange.peer,
        "client": exchange.client,
        "user_agent": exchange.user_agent,
        "method": exchange.method,
        "path": exchange.path,
        "model": exchange.model,
        "stream": exchange.stream,
        "max_tokens": sampling.get("max_tokens"),
        "temperature": sampling.get("temperature"),
        "seed": sampling.get("seed"),
        "status": exchange.status,
        "outcome": exchange.outcome,
        "reason": exchange.reason,
        "error_type": exchange.error_type,
        "error_code": exchange.error_code,
        "findings": exchange.findings,
        "read_whole": exchange.read_whole,
        "finish_reasons": exchange.finish_reasons and exchange.finish_reasons[:MAX_LOGGED_CHOICES],
        "events": exchange.events,
        "bytes_in": exchange.bytes_in,
        "bytes_out": exchange.bytes_out,
        "input_tokens": exchange.input_tokens,
        "cached_tokens": exchange.cached_tokens,
        "output_tokens": exchange.output_tokens,
        "prefill": exchange.prefill,
        "prefill_target": exchange.prefill_target,
        "recovery": exchange.recovery,
        "recovery_by": exchange.recovery_by,
        "recovery_via": exchange.recovery_via,
        "recovery_reason": exchange.recovery_reason,
        "preemptions": exchange.preemptions,
        "counted_by_peer": exchange.is_counted_by_peer,
        "quarantined_as": exchange.quarantined_as,
        "capture": exchange.capture and exchange.capture.path,
        "trace_id": exchange.trace_id,
        "queue_s": _rounded(exchange.queue_s),
        "prefill_s": _rounded(exchange.prefill_s),
        "recovery_s": _rounded(exchange.recovery_s),
        "ttft_s": _rounded(exchange.ttft_s),
        "max_gap_s": _rounded(exchange.max_gap_s),
        "client_stall_s": _rounded(exchange.client_stall_s),
        "duration_s": _rounded(exchange.duration_s),
    }


def _json_line(event: EventDict) -> bytes:
    event["timestamp"] = datetime.now(UTC)
    try:
        return _encode(event)
    except UnicodeEncodeError:
        # A path or command that is not UTF-8 has lone surrogates, which only `json` can escape.
        return json.dumps(event, default=str).encode()


def _as_json(logger: WrappedLogger, method: str, event: EventDict) -> str:
    return _json_line(event).decode()


def log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio's own handler prints callbacks with their arguments, which can be a client's bytes."""
    log.error("internal_error", exc_info=context.get("exception"))


def _harmless_text(error: BaseException) -> str | None:
    """That of an error which the interpreter or the kernel has worded, from names in the program alone."""
    if isinstance(error, AttributeError | NameError | ImportError) and error.name:
        return str(error)
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return None


def _without_exception_text(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    """An exception's text can quote a prompt or a key, so most are logged by type and place alone."""
    error = event.pop("exc_info", None)
    if error is True:
        error = sys.exception()
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]  # the group's own place is only where a task was awaited
    if isinstance(error, BaseException):
        event["error"] = type(error).__name__
        if text := _harmless_text(error):
            event.setdefault("message", text)
        event["where"] = [
            f"{Path(frame.f_code.co_filename).name}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
    return event


def _without_unknowns(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    return {name: value for name, value in event.items() if value is not None}


class _LibraryHandler(logging.Handler):
    """Brings in the standard library's log, less each record's arguments, for the same reason."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning(
            "library_message",
            logger=record.name,
            message=str(record.msg).partition("\n")[0],
            exc_info=record.exc_info and record.exc_info[1],
        )


class Log:
    """While entered, the whole process logs to the descriptor."""

    def __init__(self, settings: Settings, fd: int) -> None:
        self._settings = settings
        self._on_terminal = os.isatty(fd)
        self._for_console = settings.log_format == "console" or (
            settings.log_format == "auto" and self._on_terminal
        )
        self._writes_requests_directly = not self._for_console and settings.log_level in ("debug", "info")
        self._writer = LogWriter(fd)
        self._handler = _LibraryHandler(logging.WARNING)

    @property
    def dropped(self) -> int:
        return self._writer.dropped

    async def until_written(self) -> None:
        while self._writer.has_pending:  # noqa: ASYNC110  # a thread writes them
            await asyncio.sleep(_POLL_S)

    def take_turns_through(self, descriptor: int) -> None:
        """With the other relays, which write to the same place."""
        self._writer.lock_descriptor = os.dup(descriptor)

    def write_after(self, wait: Callable[[], None]) -> None:
        self._writer.before_write = wait

    def request(self, exchange: Exchange) -> None:
        fields, level = request_fields(exchange), level_of(exchange)
        if self._writes_requests_directly:
            # The same line as structlog's processors would make, in a third of the time.
            fields["event"], fields["level"] = "request", level
            self._writer.write_line(_json_line(fields))
        else:
            log.log(_LEVELS[level], "request", **fields)

    def __enter__(self) -> Self:
        processors: list[Processor] = [structlog.processors.add_log_level, _without_exception_text]
        if self._for_console:
            processors += [
                structlog.processors.TimeStamper("%H:%M:%S", utc=False),
                _without_unknowns,
                # Quoting every string keeps a client's escape sequences away from the terminal.
                structlog.dev.ConsoleRenderer(
                    colors=self._on_terminal, sort_keys=False, repr_native_str=True, pad_event_to=14
                ),
            ]
        else:
            processors.append(_as_json)
        structlog.configure(
            processors=processors,
            wrapper_class=structlog.make_filtering_bound_logger(self._settings.log_level),
            logger_factory=lambda *_: self._writer,
        )
        logging.root.addHandler(self._handler)
        return self

    def __exit__(self, *_: object) -> None:
        logging.root.removeHandler(self._handler)
        structlog.reset_defaults()
        # By default, a thread's late line would be printed, and a stalled stdout would then hold the exit.
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        self._writer.close()
