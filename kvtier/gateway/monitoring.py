"""What an operator sees of the gateway: its metrics, and a line of JSON for each request."""

import json
import logging
import logging.handlers
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtier.core.errors import StartupError
from kvtier.gateway.apis.base import Usage
from kvtier.gateway.backends import Backends

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


@dataclass
class Record:
    """What has become of one request. It holds no prompt, no reply and no user."""

    route: str
    request_id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrived: datetime = field(default_factory=lambda: datetime.now(UTC))
    began_at: float = field(default_factory=time.monotonic)
    tenant: str | None = None
    session_id: str | None = None
    model: str = ""
    """One that a backend serves, so that no caller can add to the metrics' labels."""
    engine: str | None = None
    status: int = 0
    """As the request has ended, even if its stream had begun under 200. 499 is a hang-up."""
    error: str | None = None
    usage: Usage | None = None
    reserved_tokens: int = 0
    step: int = 0
    queue_seconds: float = 0.0
    first_token_seconds: float | None = None
    failovers: int = 0


class RequestLog:
    def __init__(self, path: Path | None) -> None:
        """A file is opened anew once it has been moved, as by logrotate."""
        self._handler: logging.Handler = logging.StreamHandler(sys.stdout)
        if path is not None:
            try:
                self._handler = logging.handlers.WatchedFileHandler(path)
            except OSError as error:
                raise StartupError(f"can't write request_log {path}: {error.strerror}") from None

    def write(self, record: Record, seconds: float) -> None:
        line = {"timestamp": record.arrived.isoformat(timespec="milliseconds"), **vars(record)}
        line |= {"usage": record.usage and record.usage._asdict(), "seconds": seconds}
        shown = {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in line.items()
            if value not in (None, "") and name not in ("arrived", "began_at")
        }
        entry = logging.makeLogRecord({"msg": json.dumps(shown)})
        try:
            self._handler.handle(entry)
        except OSError:  # The file can't be opened anew.
            self._handler.handleError(entry)

    def close(self) -> None:
        self._handler.close()


class _BackendCollector(Collector):
    def __init__(self, backends: Backends) -> None:
        self._backends = backends

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvtier_gateway_{name}", text, labels=labels)

        up = gauge("engine_up", "Whether the engine answers.", "model", "engine")
        wrong = gauge(
            "engine_set_up_wrong",
            "Whether the engine has another model or secret.",
            "model",
            "engine",
        )
        running = gauge("running_requests", "The requests that it has now.", "model", "engine")
        for engine in self._backends.engines:
            for family, value in (
                (up, bool(engine.is_up)),
                (wrong, bool(engine.problem)),
                (running, engine.running),
            ):
                family.add_metric([engine.model, engine.url], value)
        daemons = gauge("daemon_up", "Whether the daemon answers.", "daemon")
        for daemon in self._backends.daemons.values():
            daemons.add_metric([daemon.name], daemon.is_up)
        waiting = gauge("waiting_requests", "The requests that wait for a ticket.", "model")
        for model, nodes in self._backends.nodes.items():
            waiting.add_metric([model], sum(len(node.waits) for node in nodes))
        yield from (up, wrong, running, daemons, waiting)


class Metrics:
    def __init__(self, backends: Backends) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_BackendCollector(backends))
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvtier_gateway_{name}", text, labels, registry=self.registry)

        def seconds(name: str, text: str) -> Histogram:
            name = f"kvtier_gateway_{name}_seconds"
            return Histogram(name, text, ["model"], registry=self.registry, buckets=_SECONDS)

        self._requests = counter(
            "requests", "Requests that have ended.", "tenant", "model", "route", "status"
        )
        self._tokens = counter(
            "tokens",
            "Tokens by kind: prompt, completion, cached, or reserved by tickets.",
            "tenant",
            "model",
            "kind",
        )
        self._failovers = counter("failovers", "Requests that have lost an engine.", "model")
        self._unadmitted = counter(
            "unadmitted_requests", "Those that ran without a ticket.", "model"
        )
        self.estimated_prompts = counter(
            "estimated_prompts", "Those that no engine would count, so that bytes were.", "model"
        )
        self._queue = seconds("queue", "The time to get a ticket.")
        self._first_token = seconds("first_token", "From a stream's arrival to its first token.")
        self._duration = seconds("request", "From a request's arrival to its end.")

    def observe(self, record: Record, seconds: float) -> None:
        tenant, model = record.tenant or "", record.model
        self._requests.labels(tenant, model, record.route, record.status).inc()
        if record.engine is None:
            return
        self._failovers.labels(model).inc(record.failovers)
        self._unadmitted.labels(model).inc(not record.reserved_tokens)
        self._queue.labels(model).observe(record.queue_seconds)
        self._duration.labels(model).observe(seconds)
        if record.first_token_seconds is not None:
            self._first_token.labels(model).observe(record.first_token_seconds)
        if record.usage is not None:
            kinds = ("prompt", "completion", "cached", "reserved")
            for kind, count in zip(kinds, (*record.usage, record.reserved_tokens), strict=True):
                self._tokens.labels(tenant, model, kind).inc(count)
