"""What an old relay tells the leading one. The rules for changing these are those of `state.py`."""

import msgspec

from proxy.report.history import Recent
from proxy.report.metrics import Counts
from proxy.worker.evidence import EvidenceReport, RequestKind
from proxy.worker.suspicion import Suspicion


class Report(msgspec.Struct):
    """Its open requests as they stand, and what has ended since its last report."""

    revision: int
    """Of the leader's state, as far as it has heard."""
    open_requests: int
    inflight: int
    queued: int
    any_admitted: bool
    awaiting_first_token: int
    body_bytes: int
    silences: dict[int, dict[RequestKind, float]]
    evidence: dict[int, EvidenceReport]
    """Both by the worker's id."""
    used_at: float
    counts: Counts
    recent: Recent
    inflight_by_label: dict[str, int] = {}
    queued_by_label: dict[str, int] = {}


class Parting(msgspec.Struct):
    """A relay's first report as an old one, with what changes too often to be in the saved state."""

    report: Report
    suspicion: Suspicion
