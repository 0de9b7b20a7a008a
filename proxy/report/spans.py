"""One OpenTelemetry span for each request. It needs the `otel` extra."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.exchange import Exchange

_FLUSH_TIMEOUT_S = 2
# Encoding a batch holds the interpreter lock that the streams need, so batches are small and frequent.
_BATCH_SPANS = 64
_OPERATION_BY_ROUTE = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
_W3C = TraceContextTextMapPropagator()


def _exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if (protocol or "").strip() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _batch_spans() -> int:
    if chosen := os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"):
        return int(chosen)
    # The SDK refuses a batch that is larger than its queue.
    return min(_BATCH_SPANS, int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _BATCH_SPANS))


def _is_exportable(value: object) -> bool:
    """OTLP's integers have 64 bits, and JSON's have no limit."""
    return abs(value) < 2**63 if isinstance(value, int) else value is not None


def _attributes(exchange: Exchange) -> dict[str, Any]:
    operation = _OPERATION_BY_ROUTE.get(exchange.route)
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": operation and "vllm",
        "gen_ai.request.model": exchange.model,
        "gen_ai.request.stream": exchange.stream,
        "gen_ai.request.choice.count": exchange.choice_count if exchange.choice_count != 1 else None,
        "gen_ai.response.finish_reasons": (exchange.finish_reasons or [])[:256] or None,
        "gen_ai.response.time_to_first_chunk": exchange.ttft_s,
        "gen_ai.usage.input_tokens": exchange.input_tokens,
        "gen_ai.usage.output_tokens": exchange.output_tokens,
        "http.request.method": exchange.method,
        "http.response.status_code": exchange.status,
        "http.route": exchange.route if exchange.route != "other" else None,
        "url.path": exchange.path,
        "client.address": exchange.peer,
        "user_agent.original": exchange.user_agent,
        "tailrace.request_id": exchange.request_id,
        "tailrace.protocol": exchange.protocol,
        "tailrace.outcome": exchange.outcome,
        "tailrace.reason": exchange.reason,
        "tailrace.findings": exchange.findings or None,
        "tailrace.queue_s": exchange.queue_s,
        "tailrace.prefill_s": exchange.prefill_s,
        "tailrace.recovery": exchange.recovery,
        "tailrace.recovery_by": exchange.recovery_by,
        "tailrace.recovery_via": exchange.recovery_via,
        "tailrace.recovery_reason": exchange.recovery_reason,
        "tailrace.recovery_s": exchange.recovery_s,
        "tailrace.client_stall_s": exchange.client_stall_s or None,
    }
    return {name: value for name, value in attributes.items() if _is_exportable(value)}


class Traces:
    """The SDK's thread exports from a bounded queue, and drops spans when the collector falls behind."""

    def __init__(self) -> None:
        ours = Resource.create({SERVICE_NAME: "tailrace", SERVICE_VERSION: version("tailrace")})
        self._provider = TracerProvider(
            resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        processor = BatchSpanProcessor(_exporter(), max_export_batch_size=_batch_spans())
        self._provider.add_span_processor(processor)
        # It would warn of each malformed tracestate, which any client can send.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        self._tracer = self._provider.get_tracer("tailrace", version("tailrace"))
        self._open: dict[Exchange, Span] = {}

    def begin(self, exchange: Exchange, incoming: Mapping[str, str]) -> Sequence[tuple[bytes, bytes]]:
        """Returns the headers that make the worker's span a child of ours."""
        carrier: dict[str, list[str]] = {"traceparent": [], "tracestate": []}
        for name, value in incoming.items():  # tracestate may come as several headers
            if name.lower() in carrier:
                carrier[name.lower()].append(value)
        parent = _W3C.extract(carrier, Context())
        span = self._open[exchange] = self._tracer.start_span("request", parent, SpanKind.SERVER)
        exchange.trace_id = f"{span.get_span_context().trace_id:032x}"
        passed_on: dict[str, str] = {}
        _W3C.inject(passed_on, set_span_in_context(span, Context()))
        return [(name.encode(), value.encode()) for name, value in passed_on.items()]

    def end(self, exchange: Exchange) -> None:
        if (span := self._open.pop(exchange, None)) is None:
            return
        if span.is_recording():
            operation = _OPERATION_BY_ROUTE.get(exchange.route)
            words = (operation, exchange.model) if operation else (exchange.method or "HTTP", exchange.route)
            span.update_name(" ".join(word for word in words if word and word != "other"))
            span.set_attributes(_attributes(exchange))
            # A client that leaves is no fault of this service.
            if exchange.outcome != "completed" and exchange.reason != "client_closed":
                span.set_attribute("error.type", exchange.reason or "_OTHER")
                span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Blocks, but not for a collector that is down."""
        flusher = threading.Thread(target=self._provider.shutdown, name="flush spans", daemon=True)
        flusher.start()
        flusher.join(_FLUSH_TIMEOUT_S)
