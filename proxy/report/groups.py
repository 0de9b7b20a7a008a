"""Counts what goes wrong for many requests in one way, so that it takes one row and pushes nothing out."""

from collections import Counter, deque

import msgspec

from proxy.exchange import Exchange

# What happens to 20 of 200 requests in a row is the state of things, and no longer news.
_COMMON_FROM = 20
_AMONG = 200
_QUIET_S = 600
_MAX_GROUPS = 64
_WORKERS_REFUSALS = ("worker_4xx", "worker_overloaded", "inband_4xx")


class Group(msgspec.Struct):
    first_at: float
    at: float
    count: int
    latest: Exchange


def is_always_grouped(exchange: Exchange) -> bool:
    return (exchange.outcome == "rejected" and not exchange.is_culprit) or exchange.reason == "client_closed"


def _may_be_common(exchange: Exchange) -> bool:
    """A request that failed is never grouped, and nor is one that was cut, unless by an operator."""
    if exchange.outcome == "completed":
        return bool(exchange.findings)
    return exchange.reason in _WORKERS_REFUSALS or exchange.reason == "operator"


def _name_of(exchange: Exchange) -> str:
    """Refusals are by caller too, or a batch job's would hide chat's."""
    if exchange.outcome == "rejected":
        return f"{exchange.reason}:{exchange.case or ''}:{exchange.caller}"
    return exchange.reason or " ".join(sorted(exchange.findings or ()))


class Groups:
    def __init__(self) -> None:
        self.by_name: dict[str, Group] = {}
        self._requests = 0
        self._lately: dict[str, deque[tuple[int, float]]] = {}
        """For each reason or set of findings, the numbers and times of its latest requests."""

    def count(self, at: float, exchange: Exchange) -> None:
        """For what is always grouped."""
        self.add(_name_of(exchange), Group(at, at, 1, exchange))

    def count_sound(self) -> None:
        self._requests += 1

    def count_if_common(self, at: float, exchange: Exchange) -> bool:
        self._requests += 1
        if not _may_be_common(exchange):
            return False
        name = _name_of(exchange)
        lately = self._lately[name] = self._lately.pop(name, deque(maxlen=_COMMON_FROM))
        lately.append((self._requests, at))
        if len(self._lately) > _AMONG:
            del self._lately[next(iter(self._lately))]
        known = self.by_name.get(name)
        if len(lately) < _COMMON_FROM:
            # After a reload, only the group shows that it was common.
            is_common = known is not None and at - known.at < _QUIET_S
        else:
            is_common = self._requests - lately[0][0] < _AMONG
        if is_common:
            uncounted = [then for _, then in lately if not known or then > known.at] or [at]
            self.add(name, Group(uncounted[0], at, len(uncounted), exchange))
        return is_common

    def add(self, name: str, group: Group) -> None:
        if known := self.by_name.pop(name, None):
            older, newer = (known, group) if known.at <= group.at else (group, known)
            group = newer
            if newer.first_at - older.at < _QUIET_S:
                group.first_at, group.count = min(older.first_at, newer.first_at), older.count + newer.count
        self.by_name[name] = group
        if len(self.by_name) > _MAX_GROUPS:
            # The oldest of the reason that has the most, so that a crowd of callers pushes out no other.
            [(most, _)] = Counter(name.partition(":")[0] for name in self.by_name).most_common(1)
            del self.by_name[next(name for name in self.by_name if name.partition(":")[0] == most)]

    def covers(self, at: float, exchange: Exchange) -> bool:
        """Whether this one was kept by itself before its kind turned out to be common."""
        group = self.by_name.get(_name_of(exchange)) if _may_be_common(exchange) else None
        return group is not None and group.first_at <= at <= group.at
