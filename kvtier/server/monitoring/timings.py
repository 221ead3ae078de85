"""The metrics that are kept as things happen. All others are read only when someone asks."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import prometheus_client as prometheus

from kvtier.history import Session
from kvtier.server.monitoring.keys import by_speed
from kvtier.transfer.outcomes import RestoreOutcome
from kvtier.wire.v1.watch_pb2 import RecentRestore

log = logging.getLogger(__name__)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
# Coarser, since there is a set for each method.
_CALL_SECONDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_RECENT_RESTORES = 10
_RECENT_SECONDS = 600.0
# Prometheus sees no increase in a series that starts above zero.
_ALERTING_CODES = ("OK", "UNAVAILABLE", "DATA_LOSS", "UNKNOWN")


class _Restore(NamedTuple):
    at: float
    tenant: str
    session: str | None
    requested_tokens: int
    loaded: Counter[str]
    seconds: float
    is_snapshot: bool


class Timings:
    def __init__(self, registry: prometheus.CollectorRegistry, tiers: Iterable[str]) -> None:
        restores = prometheus.Histogram(
            "kvtier_restore_seconds",
            "Time to load a restore's KV, by the slowest tier that it used.",
            ["tier"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._restores = cache(restores.labels)
        for tier in tiers:
            self._restores(tier)
        self._rebuilds = prometheus.Histogram(
            "kvtier_rebuild_seconds",
            "Time of each prefill that workers report.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._rebuilt = prometheus.Counter(
            "kvtier_rebuilt_tokens", "Tokens in those prefills.", registry=registry
        )
        self._recent: deque[_Restore] = deque(maxlen=_RECENT_RESTORES)

    def restored(self, outcome: RestoreOutcome) -> None:
        (namespace, _, session), requested, loaded, seconds = outcome
        if loaded:
            self._restores(max(loaded, key=by_speed)).observe(seconds)
        name = session.id if session and session.history.version else None
        now, tenant = time.monotonic(), namespace.tenant
        self._recent.appendleft(
            _Restore(now, tenant, name, requested, loaded, seconds, namespace.is_state)
        )
        if log.isEnabledFor(logging.DEBUG):
            fields = {
                "tenant": namespace.tenant,
                "session": name,
                "model": namespace.spec.name,
                "requested_tokens": requested,
                "tiers": loaded,
                "seconds": seconds,
            }
            text = "restored %d of %d tokens for session %r in %.4f s"
            log.debug(text, loaded.total(), requested, name, seconds, extra=fields)

    def forget_session(self, session: Session) -> None:
        name = session.tenant, session.id
        for one in [one for one in self._recent if (one.tenant, one.session) == name]:
            self._recent.remove(one)

    def rebuilt(self, tokens: int, seconds: float) -> None:
        self._rebuilds.observe(seconds)
        self._rebuilt.inc(tokens)

    def recent(self) -> list[RecentRestore]:
        now = time.monotonic()
        return [
            RecentRestore(
                tenant=one.tenant,
                session=one.session,
                age_seconds=now - one.at,
                requested_tokens=one.requested_tokens,
                tiers=one.loaded,
                seconds=one.seconds,
                is_snapshot=one.is_snapshot,
            )
            for one in self._recent
            if now - one.at < _RECENT_SECONDS
        ]


class Calls:
    """Only the daemon's own methods reach this, so callers can't add series."""

    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        counts = prometheus.Counter(
            "kvtier_calls", "Calls, by status code.", ["method", "code"], registry=registry
        )
        times = prometheus.Histogram(
            "kvtier_call_seconds",
            "Time of the calls that succeeded.",
            ["method"],
            buckets=_CALL_SECONDS,
            registry=registry,
        )
        self._counts = cache(lambda path, code: counts.labels(_method(path), code))
        self._times = cache(lambda path: times.labels(_method(path)))
        for path in ("/kvtier.v1.Cache/Save", "/kvtier.v1.Cache/Restore"):
            self._times(path)
            for code in _ALERTING_CODES:
                self._counts(path, code)

    def ended(self, path: str, code: str, seconds: float) -> None:
        self._counts(path, code).inc()
        if code == "OK":
            self._times(path).observe(seconds)
        elif log.isEnabledFor(logging.DEBUG):
            fields = {"method": _method(path), "code": code, "seconds": seconds}
            log.debug("%s ended with %s", _method(path), code, extra=fields)


def _method(path: str) -> str:
    return path.removeprefix("/kvtier.v1.")
