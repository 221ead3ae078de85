"""One device's share of the gpu tier: copies to it and from it, and room in it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from kvtier.cache.base import ChunkRead, ReadGroup, default_read_ahead_chunks
from kvtier.cache.loader import ChunkLoader
from kvtier.cache.pool import Pool
from kvtier.core.chunks import Run
from kvtier.eventloop.slices import in_slices
from kvtier.memory.pages import PageRef
from kvtier.policy.eviction.factory import idle_seconds
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.tiers.base import Buffers, TierError
from kvtier.tiers.gpu import GpuTier
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

_Done = TypeVar("_Done")


class GpuCopier:
    """The device as a `ChunkSource`."""

    queued_bytes = (0, 0)

    def __init__(self, tier: GpuTier, state: TierState, placement: PlacementIndex) -> None:
        self.tier = tier
        self.state = state
        self.failure = ""
        """Why the last copy failed, if it did."""
        self._placement = placement
        self._copies: set[asyncio.Task[Any]] = set()
        # One for each direction of the bus.
        self._threads = ThreadPoolExecutor(2, "kvtier-gpu")

    @property
    def is_quiescent(self) -> bool:
        return not self._copies

    def read_ahead_chunks(self, size_bytes: int) -> int:
        return default_read_ahead_chunks(size_bytes)

    def start_reads(self, reads: Sequence[ChunkRead]) -> list[ReadGroup]:
        return [ReadGroup((at,), self._start_read(*read)) for at, read in enumerate(reads)]

    def _start_read(self, chunk: Chunk, into: Buffers) -> asyncio.Task[list[bool]]:
        pages = self.tier.stored.pin([chunk.info.key])
        assert pages is not None
        # The release wakes those who wait to evict the chunk. It comes in the turn in which the
        # loader puts the chunk in the host tier: any sooner, and they would find it still unsaved.
        return self._start(self._read(chunk, pages, into), pages)

    async def _read(self, chunk: Chunk, pages: PageRef, into: Buffers) -> list[bool]:
        if not (is_filled := await self._copy(self.tier.drain, pages, into)):
            self.drop(chunk)
        return [is_filled]

    async def fill(self, pages: PageRef, staged: PageRef, views: Buffers) -> bool:
        """Copy from host pages, which `views` show. Says whether it worked."""
        copying = self._copy(self.tier.fill, own := pages.share(), views)
        return await asyncio.shield(self._start(copying, own, staged.share()))

    def drop(self, chunk: Chunk) -> None:
        if self.state.holds(chunk):
            self.tier.delete([chunk.info.key])
            self._placement.remove(chunk, self.state, self.tier.footprint(chunk.info.size_bytes))

    def _start(self, copying: Coroutine[Any, Any, _Done], *pins: PageRef) -> asyncio.Task[_Done]:
        """The pins are released once the thread is done."""

        def finish(task: asyncio.Task[_Done]) -> None:
            self._copies.remove(task)
            for pages in pins:
                pages.release()

        self._copies.add(task := asyncio.create_task(copying))
        task.add_done_callback(finish)
        return task

    async def _copy(
        self, copy: Callable[[Sequence[Run], Buffers], None], pages: PageRef, host: Buffers
    ) -> bool:
        runs = list(map(Run._make, pages.runs))
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, copy, runs, host)
        except TierError as error:
            if not self.failure:
                log.error("a copy on %s failed: %s", self.tier.handle.uuid, error)
            self.failure = str(error)
            return False
        self.failure = ""
        return True

    def close(self) -> None:
        self._threads.shutdown()


@dataclass(eq=False)
class GpuPool(Pool):
    """Nothing has to pass through it, so it is always selective."""

    tier: GpuTier
    copier: GpuCopier
    loader: ChunkLoader

    @property
    def _can_spill(self) -> bool:
        return True

    def _spill(self, chunk: Chunk) -> bool:
        return self.loader.demote(chunk) or super()._spill(chunk)

    async def promote(
        self, chunks: Iterable[Chunk], deadline: Deadline, insist: bool = False
    ) -> None:
        """Copy a chain here, head first, as far as it earns the room or if `insist`, fits."""
        async with self.batch_lock, contextlib.AsyncExitStack() as pins:
            for chunk in chunks:
                pages = self.pin(chunk) or (
                    await self.reserve(chunk, deadline, insist) if insist else self.take(chunk)
                )
                if pages is None:
                    return
                pins.enter_context(pages)
                if not self.state.holds(chunk) and not await self._fill(chunk, pages):
                    return

    async def _fill(self, chunk: Chunk, pages: PageRef) -> bool:
        if (staged := await self.loader.stage(chunk)) is None:
            return False
        with staged:
            if not await self.copier.fill(pages, staged, self.loader.views(staged)):
                return False
        if chunk.tiers and not self.state.holds(chunk):
            self.publish((chunk,), pages)
        return bool(chunk.tiers)

    async def evict_idle(self, now: float) -> None:
        """Take out, tails first, the chunks whose idle time-outs have passed."""
        async for key in in_slices(self.tier.keys()):
            chunk = self.placement.index.get(key)
            while chunk is not None and self.state.is_leaf(chunk) and self.is_idle(chunk):
                seconds = idle_seconds(self.placement.policy, chunk)
                if seconds is None or now - chunk.used_at < seconds:
                    break
                # A guess is no reason to lose the last copy.
                if chunk.tiers == self.state.bit:
                    self.loader.demote(chunk)
                    break
                self.remove(chunk)
                chunk = chunk.parent
