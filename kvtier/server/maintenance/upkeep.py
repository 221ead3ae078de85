"""What runs beside the calls: write-back, lifetimes, time-outs, and writing hints down."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtier.cache import CacheManager
from kvtier.cache.calibration import Calibration
from kvtier.eventloop.periodic import REST_SECONDS, Job, every
from kvtier.history import HistorySync
from kvtier.policy.eviction.threshold import ThresholdPolicy
from kvtier.policy.index import Chunk
from kvtier.server.maintenance.retention import Retention
from kvtier.transfer import Leases, SessionLifecycle
from kvtier.transfer.trace import Trace

_HINTS_SECONDS = 0.25
_USES_SECONDS = 30.0
_CALIBRATION_SECONDS = 60.0
_TOMBSTONES_SECONDS = 600.0
_EXPIRY_SECONDS = 300.0


@dataclass
class Upkeep:
    sync: HistorySync
    cache: CacheManager
    leases: Leases
    lifecycle: SessionLifecycle
    calibration: Calibration
    trace: Trace | None

    def jobs(self, kv_ttl_seconds: float | None, history_ttl_seconds: float | None) -> list[Job]:
        sessions = self.sync.sessions
        replaced_seconds = max(sessions.replaced.ttl_seconds / 10, REST_SECONDS)
        jobs = [
            *(writer.run for writer in self.cache.writers),
            every(_HINTS_SECONDS, sessions.write_hints, self._is_busy),
            every(_HINTS_SECONDS, self._maintain, self._is_busy),
            every(_USES_SECONDS, self.cache.uses.write),
            every(_CALIBRATION_SECONDS, self.calibration.write),
            every(_TOMBSTONES_SECONDS, sessions.tombstones.prune),
            every(min(replaced_seconds, _EXPIRY_SECONDS), sessions.replaced.expire),
        ]
        if self.trace is not None:
            jobs.append(every(1.0, self.trace.write))
        if isinstance(policy := self.cache.placement.policy, ThresholdPolicy):
            jobs.append(every(1.0, partial(self.expire_kv, policy.expires_at)))
        if (ttl := kv_ttl_seconds) is not None:
            expire = partial(self.expire_kv, lambda chunk: chunk.used_at + ttl)
            jobs.append(every(min(max(ttl / 10, 0.05), _EXPIRY_SECONDS), expire))
        if history_ttl_seconds is not None:
            jobs += Retention(self.sync, self.cache, self.lifecycle, history_ttl_seconds).jobs()
        return jobs

    async def flush(self) -> None:
        """Write down all that is pending. What is local comes first: a shutdown may cut this."""
        await self.sync.sessions.write_hints()
        await self.cache.flush_local()
        await self.calibration.write()
        if self.trace is not None:
            await self.trace.write()
        shared = self.sync.flush(), self.cache.flush_shared()
        outcomes = await asyncio.gather(*shared, return_exceptions=True)
        await self.sync.sessions.write_hints()
        for error in filter(None, outcomes):
            raise error

    async def expire_kv(self, expires_at: Callable[[Chunk], float]) -> None:
        now = time.time()
        expired = await self.cache.drop_where(lambda chunk: expires_at(chunk) < now, "expired")
        self.cache.counters["expired_chunks"] += expired

    def _is_busy(self) -> bool:
        cache = self.cache
        has_queue = any(any(backend.queued_bytes) for backend in cache.backends)
        return bool(has_queue or cache.gpus or self.sync.sessions.kv_expiry or any(self.leases))

    async def _maintain(self) -> None:
        sessions = self.sync.sessions
        self.cache.note_queues()
        for gpu in self.cache.gpus.values():
            await gpu.evict_idle(time.time())
        while name := sessions.kv_expiry.pop_due(sessions.now()):
            if session := await sessions.get(*name):
                self.lifecycle.drop_kv(session)
            await asyncio.sleep(0)
