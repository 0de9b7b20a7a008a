"""Whether traces are wanted. Until they are, nothing of OpenTelemetry is imported."""

import os
from typing import TYPE_CHECKING

import structlog

if TYPE_CHECKING:
    from proxy.report.spans import Traces

log = structlog.get_logger()


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def open_traces() -> "Traces | None":
    exporters = _setting("TRACES_EXPORTER")
    has_endpoint = _setting("EXPORTER_OTLP_ENDPOINT") or _setting("EXPORTER_OTLP_TRACES_ENDPOINT")
    if _setting("SDK_DISABLED") == "true" or not ("otlp" in exporters if exporters else has_endpoint):
        return None
    # Neither stops the start: the variables may be meant for the worker, which inherits them.
    try:
        from proxy.report.spans import Traces

        return Traces()
    except ImportError:
        message = "Traces need the otel extra. In a clone of tailrace, run: pip install '.[otel]'"
    except (ValueError, OSError):
        message = "An OTEL_* variable has a value that the OpenTelemetry SDK refuses."
    log.warning("traces_off", message=message)
    return None
