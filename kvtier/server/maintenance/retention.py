"""Deletes each session when it has been idle for `history_ttl`.

Scans are dear, so they are seldom, and look ahead to what will be due before the next.
"""

import asyncio
import contextlib
import random
from dataclasses import dataclass

from kvtier.cache import CacheManager
from kvtier.core.errors import Damaged
from kvtier.eventloop.periodic import Job, every
from kvtier.history import HistorySync
from kvtier.history.expiry import Expiry, Name
from kvtier.history.records import record_pages
from kvtier.transfer import SessionLifecycle

_SCAN_SECONDS = 600.0
_LISTING_SECONDS = 3600.0
_LOOK_SHARE = 1 / 30
_RETRY_SECONDS = 5.0
_PAGE_ROWS = 256
# They share a commit, and all erase their KV in the turn of the loop that follows it.
_AT_ONCE = 32
# A scan that finds more than this waits for those that are overdue.
_MAX_AHEAD = 2**16
# New histories wait behind the deletes that are on their way to the bucket.
_MAX_UNSENT = 128
_PAUSE_SECONDS = 0.05


@dataclass(eq=False)
class Retention:
    sync: HistorySync
    cache: CacheManager
    lifecycle: SessionLifecycle
    ttl_seconds: float

    def __post_init__(self) -> None:
        self._due = Expiry()
        self._scan_at = self._list_at = 0.0

    def jobs(self) -> list[Job]:
        seconds = min(max(self.ttl_seconds / 10, 0.05), 1.0)
        return [every(seconds, step) for step in (self._scan, self._list, self._expire)]

    async def _scan(self) -> None:
        now, period_seconds = self.sync.sessions.now(), min(self.ttl_seconds / 2, _SCAN_SECONDS)
        if now < self._scan_at:
            return
        cutoff = now + 2 * period_seconds - self.ttl_seconds
        async for page in record_pages(self.sync.sessions.database, _PAGE_ROWS):
            for row in page:
                if row.used_at < cutoff:
                    await self._expect((row.tenant, row.id), row.used_at)
        self._scan_at = now + period_seconds

    async def _list(self) -> None:
        """The sessions of which no daemon may have a copy."""
        now, period_seconds = self.sync.sessions.now(), min(self.ttl_seconds / 2, _LISTING_SECONDS)
        if now < self._list_at or self.sync.is_cut_off:
            return
        cutoff = now + 2 * period_seconds - self.ttl_seconds
        async for name, used_at in self.sync.inventory.idle_sessions(cutoff, period_seconds):
            await self._expect(name, used_at)
        # At random, so that daemons which started together share the slices.
        self._list_at = now + period_seconds * random.uniform(0, _LOOK_SHARE)

    async def _expect(self, name: Name, used_at: float) -> None:
        self._due.set(name, used_at, self.ttl_seconds)
        if len(self._due) > _MAX_AHEAD and used_at + self.ttl_seconds < self.sync.sessions.now():
            await self._expire()

    async def _expire(self) -> None:
        sync = self.sync
        while not sync.is_cut_off:
            if sync.has_bucket and len(sync.sessions.unsent.deletions) >= _MAX_UNSENT:
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            now = self.sync.sessions.now()
            batch = [name for _ in range(_AT_ONCE) if (name := self._due.pop_due(now))]
            if not batch:
                return
            await asyncio.gather(*(self._expire_one(name, now) for name in batch))
            # Or deletes would pile up, and every write would wait for them all.
            for backend in self.cache.local_backends:
                if not backend.queue.breaker.is_tripped:
                    await backend.finish_deletes()

    async def _expire_one(self, name: Name, now: float) -> None:
        cutoff = now - self.ttl_seconds
        retry_as_of = cutoff + min(_RETRY_SECONDS, self.ttl_seconds / 10)
        self._due.set(name, retry_as_of, self.ttl_seconds)
        has_expired, session = await self.lifecycle.expire(*name, cutoff), None
        self.cache.counters["expired_sessions"] += has_expired
        with contextlib.suppress(Damaged):
            session = await self.sync.sessions.get(*name)
        if session is not None:
            self._due.set(name, max(session.used_at, retry_as_of), self.ttl_seconds)
        if session is None or session.used_at > cutoff + 2 * _SCAN_SECONDS:
            self._due.set(name, 0.0, 0.0)
