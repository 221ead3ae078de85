"""The Watch service, and the daemon's answer to a scrape."""

import time
from collections import Counter

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from kvtier.eventloop.periodic import pause
from kvtier.history.quota.limits import HistoryQuota
from kvtier.server.monitoring import readings
from kvtier.server.monitoring.collector import StatusCollector
from kvtier.server.monitoring.status import StatusReporter
from kvtier.server.monitoring.timings import Calls, Timings
from kvtier.server.net.http import Reply, json_reply
from kvtier.server.requests.diagnosis import summary
from kvtier.server.requests.recent import RecentLog
from kvtier.server.rpc.guard import Call
from kvtier.wire.messages import to_json
from kvtier.wire.v1 import watch_pb2 as pb

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class WatchService:
    def __init__(
        self,
        reporter: StatusReporter,
        counters: Counter[str],
        quota: HistoryQuota,
        metrics: prometheus.CollectorRegistry,
        recent: RecentLog,
        wants_gpu: bool,
    ) -> None:
        self._reporter = reporter
        self._counters = counters
        self._quota = quota
        self._metrics = metrics
        self._recent = recent
        self._tiers_on = reporter.tiers_on
        # A gpu tier that was asked for is off if no GPU could have a pool.
        self._wanted_tiers = {*self._tiers_on, *(["gpu"] if wants_gpu else [])}
        self.timings = Timings(metrics, self._tiers_on)
        # Apart from `metrics`, so that the periodic readings do not pay for these.
        self._scraped_only = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._scraped_only)
        self.calls = Calls(self._scraped_only)
        self.readings = readings.Readings(self.read())

    def read(self) -> readings.Reading:
        return readings.read(time.monotonic(), self._counters, self._metrics.collect())

    async def keep_reading(self) -> None:
        while True:
            await pause(readings.PERIOD_SECONDS)
            self.readings.kept.append(self.read())

    async def get_overview(self, request: pb.GetOverviewRequest, call: Call) -> pb.Overview:
        return await self.overview()

    async def overview(self) -> pb.Overview:
        state, now = self._state(), self.read()
        before = self.readings.before(now.at)
        return pb.Overview(
            status=state.status,
            degraded_tiers=state.degraded,
            window_seconds=now.at - before.at,
            rates=readings.rates(before, now),
            latencies=readings.latencies(before, now),
            gauges=now.gauges,
            restores=self.timings.recent(),
            requests=map(summary, self._recent.latest),
        )

    async def scrape(self) -> Reply:
        sources: list[Collector] = [self._state(), self._metrics, self._scraped_only]
        return Reply(b"".join(map(prometheus.generate_latest, sources)), _PROMETHEUS_TEXT)

    async def status(self) -> Reply:
        return json_reply(to_json(self._reporter.status()))

    def _state(self) -> StatusCollector:
        status = self._reporter.status()
        degraded = sorted(tier for tier in self._wanted_tiers if status.tiers[tier].note)
        return StatusCollector(status, self._tiers_on, degraded, self._quota)
