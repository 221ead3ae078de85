"""Holds a tier's writes to its budget, which a restart does not refill."""

import contextlib
import logging
import struct
import time
from collections import Counter
from collections.abc import Iterator

from kvtier.cache.backends.write_queue import Write
from kvtier.cache.base import StateStore
from kvtier.core.errors import Damaged, Unavailable
from kvtier.core.units import format_size
from kvtier.policy.budget import DAY_SECONDS
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex

log = logging.getLogger(__name__)

_KEY = b"disk_writes"
# The bytes spent, the Unix time at which that was so, and the burst that they were spent of.
_ROW = struct.Struct("<ddd")
# So much of the budget is recorded as spent in advance, which spares most writes a commit.
_ADVANCE_SECONDS = 60.0
_WARNING_SECONDS = 3600.0


class WriteLimit:
    def __init__(
        self, tier: TierState, placement: PlacementIndex, counters: Counter[str], store: StateStore
    ) -> None:
        self.budget = placement.budgets[tier]
        self._state = tier
        self._placement = placement
        self._counters = counters
        self._store = store
        self._flushes = 0
        self._advance_bytes = 0.0
        self._warn_at = 0.0
        self._recover()

    def _recover(self) -> None:
        budget = self.budget
        try:
            row = self._store.read(_KEY)
        except Damaged as error:
            log.warning("the disk's write budget starts at half: %s", error)
            budget.spend(budget.burst_bytes / 2, time.time())
            return
        if row is not None:
            spent_bytes, at, burst_bytes = _ROW.unpack_from(row)
            # A budget that was lowered starts empty at worst, not in debt for days.
            if budget.burst_bytes < burst_bytes:
                spent_bytes = min(spent_bytes, budget.burst_bytes)
            budget.spend(spent_bytes, at)

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Meanwhile any write may have what is left, since memory may be about to lose it."""
        self._flushes += 1
        try:
            yield
        finally:
            self._flushes -= 1

    def allows(self, chunk: Chunk, write: Write, batch_bytes: int) -> bool:
        """`batch_bytes` were allowed before it, and are yet to be spent."""
        now = time.time()
        is_worthy = self._flushes or self._placement.earns_write(chunk, self._state, now)
        if is_worthy and self.budget.left_bytes(now) > batch_bytes:
            write.is_over_budget = False
            return True
        self._decline(chunk, write)
        return False

    def has_plenty(self, size_bytes: int) -> bool:
        """Whether writes of so many bytes would all be allowed, whatever they are worth."""
        now = time.time()
        return not self.budget.is_short(now) and self.budget.left_bytes(now) > size_bytes

    def decline_with_parent(self, chunk: Chunk, write: Write) -> None:
        self.budget.offer_more(chunk.info.size_bytes)
        self._decline(chunk, write)

    def _decline(self, chunk: Chunk, write: Write) -> None:
        # A conversation offers its head again at each turn, and would have written it once.
        if write.is_over_budget:
            return
        write.is_over_budget = True
        self._counters[f"over_budget_bytes.{self._state.name}"] += chunk.info.size_bytes
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + _WARNING_SECONDS
            log.warning(
                "there is more new KV than the disk's write budget of %s a day, so only the most "
                "valuable is written; raise disk_writes_per_day if the drive is rated for more",
                format_size(self.budget.bytes_per_day),
            )

    async def reserve(self, size_bytes: int) -> None:
        """Comes before the write, so that a crash during it does not undo the charge."""
        if size_bytes <= self._advance_bytes:
            return
        budget, now = self.budget, time.time()
        advance_bytes = size_bytes + budget.bytes_per_day * _ADVANCE_SECONDS / DAY_SECONDS
        spent_bytes = budget.burst_bytes - budget.left_bytes(now) + advance_bytes
        row = _ROW.pack(spent_bytes, now, budget.burst_bytes)
        with contextlib.suppress(Unavailable):
            await self._store.write({_KEY: row})
            self._advance_bytes = advance_bytes

    def spend(self, size_bytes: int) -> None:
        self._advance_bytes -= size_bytes
        self.budget.spend(size_bytes, time.time())
