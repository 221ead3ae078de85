"""One slower tier's reads and removals, with its tier kept in step."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from kvtier.cache.backends.delete_log import DeleteLog
from kvtier.cache.backends.delete_queue import DeleteQueue
from kvtier.cache.backends.reads import Reads
from kvtier.cache.backends.write_limit import WriteLimit
from kvtier.cache.backends.write_queue import Backlog
from kvtier.cache.pool import Keeper
from kvtier.core.chunks import ChunkInfo
from kvtier.history.journal import Journal
from kvtier.memory.pages import PageRef
from kvtier.policy.costs import Costs
from kvtier.policy.index import Chunk, TierState
from kvtier.tiers.base import Buffers, ChunkLost, Tier, TierError

log = logging.getLogger(__name__)

_TOUCHED_KEYS = 4096


class Stager(Keeper, Protocol):
    costs: Costs
    journal: Journal

    async def stage(self, chunk: Chunk) -> PageRef | None:
        """Host pages that hold the chunk's bytes."""

    def views(self, pages: PageRef) -> Buffers: ...

    def settled(self, chunks: Iterable[Chunk]) -> None:
        """These chunks wait for this tier no longer."""


@dataclass(frozen=True)
class Pace:
    delay_seconds: float
    """How long a new chunk waits. One that is replaced meanwhile is never written."""
    batch_bytes: int
    readers: int


class SlowTier:
    """It only queues its deletes. `Backing` adds the task that carries them out, and the writes."""

    is_shared = False
    """Whether other daemons change the tier too."""
    max_queued_deletes: int | None = None
    """In memory. A local tier's are bounded by its size."""

    def __init__(self, tier: Tier, state: TierState, keeper: Stager, pace: Pace) -> None:
        self.tier = tier
        self.state = state
        self.limit: WriteLimit | None = None
        self._keeper = keeper
        self._placement = keeper.placement
        self._writer = ThreadPoolExecutor(1, f"kvtier-{tier.name}-write")
        self._reads = Reads(tier, pace.readers)
        self._backlog = Backlog(state, pace.batch_bytes)
        self._wake = asyncio.Event()
        delete_log = DeleteLog(keeper.journal, tier.name)
        self.deletes = DeleteQueue(tier.name, delete_log, self._wake.set, self.max_queued_deletes)

    @property
    def used_bytes(self) -> int:
        return self.state.used_bytes

    def cancel(self, chunk: Chunk) -> None:
        """Do not write the chunk, or undo the write that is under way."""
        self._backlog.queue.pop(chunk, None)
        self._backlog.ordered.discard(chunk)
        self._backlog.refused.pop(chunk, None)
        if self.limit:
            self.limit.forget(chunk)
        if chunk in self._backlog.writing:
            self._backlog.writing.remove(chunk)
            self.doom(chunk.info.key)

    def remove(self, chunk: Chunk) -> None:
        if self.state.holds(chunk):
            self._take_off(chunk)
            self.doom(chunk.info.key)

    def is_idle(self, chunk: Chunk) -> bool:
        """Whether no write that is under way continues the chunk."""
        return all(other.parent is not chunk for other in self._backlog.writing)

    def evict(self, chunk: Chunk) -> bool:
        """As `Pool.evict`. There is never anything to wait for."""
        self._keeper.counters[f"evicted_chunks.{self.state.name}"] += 1
        self.remove(chunk)
        if chunk.tiers:
            self._backlog.note_evicted(chunk)
        return True

    def let_go(self, chunk: Chunk) -> None:
        """This daemon has no more use for the chunk, though others may have."""
        if self.state.holds(chunk):
            self._take_off(chunk)
            self.discard(chunk.info)

    def discard(self, info: ChunkInfo) -> None:
        """As `doom`, but if there are many such, `finish_deletes` does not wait for it."""
        self.deletes.defer(info.key, self.tier.footprint(info.size_bytes))

    def erase(self, info: ChunkInfo) -> None:
        """The chunk has been let go. Its delete must finish, even after a restart."""
        if self.is_shared or info.key in self.deletes:
            self.deletes.erase(info)

    def _add(self, chunk: Chunk) -> None:
        self._placement.add(chunk, self.state, self.tier.footprint(chunk.info.size_bytes))

    def _take_off(self, chunk: Chunk) -> None:
        self._placement.remove(chunk, self.state, self.tier.footprint(chunk.info.size_bytes))
        self._keeper.removed(chunk)

    def doom(self, key: bytes) -> None:
        """Delete from the tier a key that the tier does not hold."""
        self.deletes.add(key)

    def read(self, chunk: Chunk, into: Buffers) -> asyncio.Task[bool]:
        """Gives whether the buffers then hold the chunk. Never cancel it: a thread writes there."""
        return asyncio.create_task(self._finish_read(chunk, self._reads.start(chunk.info, into)))

    async def _finish_read(self, chunk: Chunk, reading: asyncio.Future[None]) -> bool:
        try:
            await reading
        except ChunkLost as error:
            log.warning("dropped a chunk from the %s tier: %s", self.tier.name, error)
            self._keeper.counters[f"damaged_chunks.{self.tier.name}"] += 1
            self.remove(chunk)
            return False
        except TierError as error:
            log.warning("could not read from the %s tier: %s", self.tier.name, error)
            self._keeper.counters[f"failed_reads.{self.tier.name}"] += 1
            return False
        finally:
            self._reads.end(reading)
            if not self._reads and (self._backlog.queue or self.deletes):
                self._wake.set()
        return True

    async def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TierError):
            for at in range(0, len(keys), _TOUCHED_KEYS):
                part = keys[at : at + _TOUCHED_KEYS]
                await loop.run_in_executor(self._writer, self.tier.touch, part, used_at)

    async def count_strays(self) -> int | None:
        """How many chunks the tier has that are neither held, nor being written or deleted.

        None if the tier fails, or has more waiting to be deleted than the loop can go through.
        """
        if self.deletes.deferred_bytes:
            return None

        def scan() -> list[bytes]:
            return [info.key for info, _ in self.tier.scan()]

        try:
            # On the writer's thread, so that the answer comes in order with every change.
            keys = await asyncio.get_running_loop().run_in_executor(self._writer, scan)
        except TierError:
            return None
        chunks = (self._placement.index.get(key) for key in keys if key not in self.deletes)
        return sum(not (c and (self.state.holds(c) or c in self._backlog.writing)) for c in chunks)

    async def finish_deletes(self) -> None:
        """Raises only if a delete fails. A full disk refuses writes, and deletes all the same."""
        await self.deletes.log.sync()
        await self.deletes.finish()

    async def finish_discards(self) -> None:
        await self.deletes.finish_deferred()

    async def _delete_doomed(self) -> None:
        await self.deletes.drain(self._delete)

    async def _delete(self, keys: Sequence[bytes], known: Sequence[ChunkInfo]) -> None:
        await self._reads.wait_for(set(keys))
        await asyncio.get_running_loop().run_in_executor(self._writer, self.tier.delete, keys)

    def close(self) -> None:
        self.deletes.log.close()
        self._writer.shutdown()
        self._reads.close()
        self.tier.close()
