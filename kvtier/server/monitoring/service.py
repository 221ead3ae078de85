"""The Watch service, and the daemon's answer to a scrape."""

import time

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from kvtier.eventloop.periodic import pause
from kvtier.server.auth.tokens import ANYONE
from kvtier.server.monitoring import readings
from kvtier.server.monitoring.state import State
from kvtier.server.monitoring.timings import Calls, Timings
from kvtier.server.net.http import Reply
from kvtier.server.parts import Parts
from kvtier.server.rpc.admin_service import AdminService
from kvtier.server.rpc.guard import Call
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import watch_pb2 as pb
from kvtier.wire.v1.admin_pb2 import GetStatusRequest

_STATUS_SECONDS = 5.0
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class WatchService:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        names = dict.fromkeys(holder.state.name for holder in parts.store.mover.holders)
        self._tiers_on = [name for name in names if name not in parts.tiers_off]
        self.timings = Timings(parts.metrics, self._tiers_on)
        # Apart from `parts.metrics`, so that the periodic readings do not pay for these.
        self._scraped_only = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._scraped_only)
        self.calls = Calls(self._scraped_only)
        self.readings = readings.Readings(self.read())

    def read(self) -> readings.Reading:
        counters = self._parts.store.mover.counters
        return readings.read(time.monotonic(), counters, self._parts.metrics.collect())

    async def keep_reading(self) -> None:
        while True:
            await pause(readings.PERIOD_SECONDS)
            self.readings.kept.append(self.read())

    async def get_overview(self, request: pb.GetOverviewRequest, call: Call) -> pb.Overview:
        return await self.overview()

    async def overview(self) -> pb.Overview:
        state, now = await self._state(), self.read()
        before = self.readings.before(now.at)
        return pb.Overview(
            status=state.status,
            degraded_tiers=state.degraded,
            window_seconds=now.at - before.at,
            rates=readings.rates(before, now),
            latencies=readings.latencies(before, now),
            gauges=now.gauges,
            restores=self.timings.recent(),
        )

    async def scrape(self) -> Reply:
        sources: list[Collector] = [await self._state(), self._parts.metrics, self._scraped_only]
        return Reply(b"".join(map(prometheus.generate_latest, sources)), _PROMETHEUS_TEXT)

    async def _state(self) -> State:
        admin = self._parts.services["Admin"]
        assert isinstance(admin, AdminService)
        call = Call(ANYONE, Deadline.after(_STATUS_SECONDS))
        status = await admin.get_status(GetStatusRequest(), call)
        # A gpu tier that was asked for is off if no GPU could have a pool.
        wanted = {*self._tiers_on, *(["gpu"] if self._parts.settings.gpu_memory else [])}
        degraded = sorted(tier for tier in wanted if status.tiers[tier].note)
        return State(status, self._tiers_on, degraded, self._parts.store.sessions.quota)
