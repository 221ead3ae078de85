"""When histories run short of room, the coldest leave the local disk. The bucket keeps them."""

import asyncio
import contextlib
import heapq
import time
from collections import Counter
from dataclasses import dataclass

from kvtier.core.errors import Damaged, Unavailable
from kvtier.history import records
from kvtier.history.expiry import Name
from kvtier.history.session import is_unsent
from kvtier.history.sessions import Sessions
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.s3.calls import BucketCalls
from kvtier.tiers.bucket.sealed import TooNew
from kvtier.wire.deadline import Deadline

# Shares of the quota. Both are below the level at which an operator is alerted.
_HIGH, _LOW = 0.6, 0.5
_CANDIDATES = 2**16
_AT_ONCE = 8
_MAKE_ROOM_SECONDS = 5.0


@dataclass(eq=False)
class HistoryEvictor:
    sessions: Sessions
    histories: HistoryReplicator
    outbox: Outbox
    calls: BucketCalls
    counters: Counter[str]

    def __post_init__(self) -> None:
        self._turn = asyncio.Lock()
        self._making_room: asyncio.Task[None] | None = None
        self._no_room = Deadline(0.0)
        """Until then saves are refused at once, since no history could leave a moment ago."""

    async def evict_if_due(self) -> None:
        if self._is_above(_HIGH) and not self.calls.problem:
            began_at = time.monotonic()
            if not await self._evict_coldest():
                # A scan that finds none to take is not worth repeating at once.
                await asyncio.sleep(20 * (time.monotonic() - began_at))

    async def make_room(self, deadline: Deadline) -> bool:
        """For a history that was refused. Says whether there may be more room now."""
        if self.calls.problem or not self._is_above(_HIGH) or self._no_room.left_seconds:
            return False
        with contextlib.suppress(Unavailable):
            # It scans all sessions, so the saves that are refused together share one.
            if self._making_room is None or self._making_room.done():
                self._making_room = self.calls.start(self._send_and_evict())
            seconds = min(_MAKE_ROOM_SECONDS, deadline.left_seconds / 2)
            await asyncio.wait([self._making_room], timeout=seconds)
        return True

    async def _send_and_evict(self) -> None:
        await self.outbox.flush()
        await self.sessions.write_hints()
        began_at = time.monotonic()
        if not await self._evict_coldest() and self._is_above(_HIGH):
            self._no_room = Deadline.after(4 * (time.monotonic() - began_at))

    async def _evict_coldest(self) -> int:
        """Returns how many have left."""
        evicted = 0
        async with self._turn:
            names = await asyncio.to_thread(self._coldest) if self._is_above(_HIGH) else []
            while names and self._is_above(_LOW):
                # One at a time where each counts, so that the warm ones stay.
                count = min(_AT_ONCE, 1 + len(names) // 64)
                batch, names[-count:] = names[-count:], []
                evicted += sum(await asyncio.gather(*map(self._evict, batch)))
        self.counters["evicted_histories"] += evicted
        return evicted

    def _is_above(self, share: float) -> bool:
        return self.sessions.quota.fill > share

    def _coldest(self) -> list[Name]:
        """The very coldest is the last."""
        found = records.scan_records(self.sessions.database)
        is_held = self.sessions.is_held
        rows = (row for key, row in found if not is_held(key, (row.tenant, row.id)))
        sent = ((r.used_at, r.tenant, r.id) for r in rows if not is_unsent(r.version, r.replica))
        return [(tenant, name) for _, tenant, name in reversed(heapq.nsmallest(_CANDIDATES, sent))]

    async def _evict(self, name: Name) -> bool:
        with contextlib.suppress(Damaged, TooNew):
            return await self.histories.evict(*name)
        return False
