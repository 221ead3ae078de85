"""The disk tier as a backend. It is this daemon's own, and makes room by evicting."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from kvtier.cache.backends.backend import Backend, Reading
from kvtier.cache.backends.write_queue import Demand, WriteQueue
from kvtier.cache.base import MIN_READ_AHEAD_CHUNKS, ReadsHang
from kvtier.core.chunks import ChunkInfo
from kvtier.policy.index import Chunk
from kvtier.policy.placement import PlacementIndex
from kvtier.tiers.base import TierError
from kvtier.tiers.disk import DiskTier

# Both are for each drive.
_READ_AHEAD_BYTES = 64 * 2**20
_READ_AHEAD_CHUNKS = 1024
_WATCH_SECONDS = 0.25
# The drives idle for some milliseconds between two batches.
_BATCH_SECONDS = 0.15


class DiskBackend(Backend):
    """The parent of a chunk that is being written is never a victim."""

    def __init__(
        self,
        tier: DiskTier,
        max_batch_bytes: int,
        queue: WriteQueue,
        placement: PlacementIndex,
        counters: Counter[str],
    ) -> None:
        super().__init__(tier, queue, placement, counters)
        self.disk = tier
        self.drives = len(tier.paths)
        self._min_batch_bytes, self._max_batch_bytes = queue.batch_bytes, max_batch_bytes

    def read_ahead_chunks(self, size_bytes: int) -> int:
        chunks = min(_READ_AHEAD_CHUNKS, _READ_AHEAD_BYTES // size_bytes)
        return self.drives * max(MIN_READ_AHEAD_CHUNKS, chunks)

    async def _await_reads(
        self, reading: Reading, chunks: Sequence[Chunk]
    ) -> list[TierError | None]:
        while (await asyncio.wait([reading], timeout=_WATCH_SECONDS))[1]:
            if self.disk.is_stalled([chunk.info.key for chunk in chunks]):
                self._counters["failed_reads.disk"] += len(chunks)
                raise ReadsHang(reading)
        return reading.result()

    @property
    def _has_unseen_chunks(self) -> bool:
        """On a drive that is out."""
        return self.disk.trusts_unseen_chunks

    async def delete(self, keys: Sequence[bytes], known: Sequence[ChunkInfo]) -> None:
        """The keys that are `known` are those that a session has given up."""
        await self._reads_over(keys)
        await self.in_order(self.disk.delete, keys, [info.key for info in known])

    def ends_batch(self, chunks: int, batch_bytes: int, size_bytes: int) -> bool:
        """Each drive gets as many chunks as the others, or the batch would wait for one."""
        if chunks % self.drives == 0:
            batch_bytes += (self.drives - 1) * size_bytes
        return batch_bytes > self.queue.batch_bytes

    async def after_batch(self) -> None:
        """Fast drives get longer batches."""
        timely_bytes = int(_BATCH_SECONDS * self.disk.write_bytes_per_second)
        self.queue.batch_bytes = min(
            max(timely_bytes, self._min_batch_bytes), self._max_batch_bytes
        )

    def make_room(self, chunk: Chunk, batch_bytes: int) -> bool:
        return self._fit_quota(chunk) and self._fit_tier(chunk, batch_bytes)

    async def free_more(self, chunks: Sequence[Chunk]) -> bool:
        if self.deletes.deferred_bytes:
            # It is the file system that is full. What is discarded goes before what is of use.
            self.deletes.expedite_batch()
            return True
        state = self.state
        more_bytes = sum(self.tier.footprint(chunk.info.size_bytes) for chunk in chunks)
        more_bytes = min(more_bytes, state.used_bytes)
        free_bytes = state.capacity_bytes - state.used_bytes
        return more_bytes > 0 and self._fit_tier(chunks[0], free_bytes + more_bytes)

    def _fit_tier(self, chunk: Chunk, size_bytes: int) -> bool:
        state, now = self.state, time.time()
        if state.used_bytes + size_bytes <= state.capacity_bytes:
            return True
        if size_bytes > state.capacity_bytes:
            return False
        parents = {other.parent for other in self.queue.writing}
        while state.used_bytes + size_bytes > state.capacity_bytes:
            victim = self._placement.victim(chunk, state, now, lambda leaf: leaf not in parents)
            if victim is None or not self._displaces(chunk, victim, now):
                return False
            lacking_bytes = state.used_bytes + size_bytes - state.capacity_bytes
            count = -(-lacking_bytes // self.tier.footprint(victim.info.size_bytes))
            run = self._placement.victims(chunk, victim, state, count)
            self._evict_run([*takewhile(lambda one: one not in parents, reversed(run))][::-1])
        return True

    def _fit_quota(self, chunk: Chunk) -> bool:
        """Make room within the quota of the chunk's tenant, at the cost of its own KV."""
        shares, now = self._placement.shares.get(self.state), time.time()
        if shares is None or (own := shares.account(chunk)).quota_bytes == math.inf:
            return True
        batch = [other for other in self.queue.writing if shares.account(other) is own]
        size_bytes = sum(self.tier.footprint(other.info.size_bytes) for other in batch)
        if size_bytes > own.quota_bytes:
            return False
        parents = {other.parent for other in batch}
        while own.used_bytes + size_bytes > own.quota_bytes:
            victim = own.victim(now, lambda leaf: leaf not in parents)
            if victim is None or not self._displaces(chunk, victim, now):
                return False
            self.evict(victim)
        return True

    def _displaces(self, chunk: Chunk, victim: Chunk, now: float) -> bool:
        if (write := self.queue.writing.get(chunk)) is None:
            return False
        is_demanded = write.demand > Demand.POLICY
        return is_demanded or self._placement.displaces(chunk, victim, self.state, now)
