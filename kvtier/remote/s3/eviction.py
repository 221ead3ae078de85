"""When histories run short of room, the coldest leave the local disk. The bucket keeps them."""

import asyncio
import contextlib
import heapq

from kvtier.history import records
from kvtier.history.database import Damaged, Database
from kvtier.history.expiry import Name
from kvtier.history.session import is_unsent
from kvtier.history.sessions import Sessions
from kvtier.remote.s3.histories import Histories
from kvtier.remote.s3.objects import TooNew

# Shares of the quota. Both are below the level at which an operator is alerted.
_HIGH, _LOW = 0.6, 0.5
_CANDIDATES = 2**16
_AT_ONCE = 8


class HistoryEvictor:
    def __init__(self, database: Database, sessions: Sessions, histories: Histories) -> None:
        self._database = database
        self._quota = sessions.quota
        self._is_held = sessions.is_held
        self._histories = histories
        self._turn = asyncio.Lock()

    @property
    def is_due(self) -> bool:
        return self._is_above(_HIGH)

    async def evict(self) -> int:
        """Returns how many have left."""
        evicted = 0
        async with self._turn:
            names = await asyncio.to_thread(self._coldest) if self.is_due else []
            while names and self._is_above(_LOW):
                # One at a time where each counts, so that the warm ones stay.
                count = min(_AT_ONCE, 1 + len(names) // 64)
                batch, names[-count:] = names[-count:], []
                evicted += sum(await asyncio.gather(*map(self._evict, batch)))
        return evicted

    def _is_above(self, share: float) -> bool:
        return self._quota.fill > share

    def _coldest(self) -> list[Name]:
        """The very coldest is the last."""
        found = records.scan_records(self._database)
        rows = (row for key, row in found if not self._is_held(key, (row.tenant, row.id)))
        sent = ((r.used_at, r.tenant, r.id) for r in rows if not is_unsent(r.version, r.replica))
        return [(tenant, name) for _, tenant, name in reversed(heapq.nsmallest(_CANDIDATES, sent))]

    async def _evict(self, name: Name) -> bool:
        with contextlib.suppress(Damaged, TooNew):
            return await self._histories.evict(*name)
        return False
