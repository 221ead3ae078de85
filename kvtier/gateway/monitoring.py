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

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtier.core.errors import StartupError
from kvtier.gateway.apis.base import Json, Usage
from kvtier.gateway.backends import Backends
from kvtier.gateway.processes.shared import SharedNumber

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

    def line(self) -> str:
        """For the log, as it ends."""
        line = {"timestamp": self.arrived.isoformat(timespec="milliseconds"), **vars(self)}
        line |= {"usage": self.usage and self.usage._asdict()}
        line |= {"seconds": time.monotonic() - self.began_at}
        shown = {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in line.items()
            if value not in (None, "") and name not in ("arrived", "began_at")
        }
        return json.dumps(shown)


class RequestLog:
    def __init__(self, path: Path | None) -> None:
        """A file is opened anew once it has been moved, as by logrotate."""
        self._handler: logging.Handler = logging.StreamHandler(sys.stdout)
        if path is not None:
            try:
                self._handler = logging.handlers.WatchedFileHandler(path)
            except OSError as error:
                raise StartupError(f"can't write request_log {path}: {error.strerror}") from None

    def write(self, line: str) -> None:
        entry = logging.makeLogRecord({"msg": line})
        try:
            self._handler.handle(entry)
        except OSError:  # The file can't be opened anew.
            self._handler.handleError(entry)

    def close(self) -> None:
        self._handler.close()


class _StateCollector(Collector):
    def __init__(self, backends: Backends, cpu_seconds: SharedNumber) -> None:
        self._backends = backends
        self._cpu_seconds = cpu_seconds

    def collect(self) -> Iterator[Metric]:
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
            waiting.add_metric([model], sum(node.waiters.total for node in nodes))
        text = "Those that no engine would count, so that bytes were."
        estimated = CounterMetricFamily("kvtier_gateway_estimated_prompts", text, labels=["model"])
        for model, count in self._backends.estimated_prompts.items():
            estimated.add_metric([model], count.total)
        text = "Each process's, as of its last request. Number 0 is the main one."
        cpu = CounterMetricFamily("kvtier_gateway_cpu_seconds", text, labels=["process"])
        for process, seconds in enumerate(self._cpu_seconds.parts):
            cpu.add_metric([str(process)], seconds)
        yield from (up, wrong, running, daemons, waiting, estimated, cpu)


class Metrics:
    def __init__(self, backends: Backends, cpu_seconds: SharedNumber) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_StateCollector(backends, cpu_seconds))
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
        self.restarts = counter("process_restarts", "Processes that have died, and been replaced.")
        self.stale_keys = Gauge(
            "kvtier_gateway_stale_keys",
            "Whether the file has a mistake, so that its earlier keys stay in force.",
            registry=self.registry,
        )
        self._queue = seconds("queue", "The time to get a ticket.")
        self._first_token = seconds("first_token", "From a stream's arrival to its first token.")
        self._duration = seconds("request", "From a request's arrival to its end.")

    def observe(self, line: Json) -> None:
        """Counts a line of the log."""
        tenant, model = line.get("tenant", ""), line.get("model", "")
        self._requests.labels(tenant, model, line["route"], line["status"]).inc()
        if "engine" not in line:
            return
        self._failovers.labels(model).inc(line["failovers"])
        self._unadmitted.labels(model).inc(not line["reserved_tokens"])
        self._queue.labels(model).observe(line["queue_seconds"])
        self._duration.labels(model).observe(line["seconds"])
        if "first_token_seconds" in line:
            self._first_token.labels(model).observe(line["first_token_seconds"])
        if "usage" in line:
            for name, count in (line["usage"] | {"reserved": line["reserved_tokens"]}).items():
                self._tokens.labels(tenant, model, name.removesuffix("_tokens")).inc(max(count, 0))
