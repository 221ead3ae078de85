"""One tier below host memory, with its place in the index kept in step."""

import asyncio
import contextlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.base import ChunkRead, ReadGroup, default_read_ahead_chunks
from kvtier.core.chunks import ChunkInfo
from kvtier.policy.index import Chunk
from kvtier.policy.placement import PlacementIndex
from kvtier.threads.outage import Outage
from kvtier.tiers.base import ChunkLost, Tier, TierError, is_logged

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Reading = asyncio.Future[list[TierError | None]]

_TOUCHED_KEYS = 4096
# A restore pauses between its windows, so reads count as over only after a moment.
_READ_PAUSE_SECONDS = 0.03


class Backend(ABC):
    """It reads at once. It only queues writes and deletes, which its `WriteBack` carries out."""

    is_shared = False
    """Whether other daemons change the tier too, so that its state may be out of date."""
    drives = 1

    def __init__(
        self,
        tier: Tier,
        queue: WriteQueue,
        placement: PlacementIndex,
        counters: Counter[str],
    ) -> None:
        self.tier = tier
        self.queue = queue
        self.state = queue.tier
        self.deletes = queue.deletes
        self._placement = placement
        self._counters = counters
        self._writer = ThreadPoolExecutor(1, f"kvtier-{tier.name}-write")
        self._reading: dict[asyncio.Task[list[bool]], list[Chunk]] = {}
        self._reading_bytes = 0
        self._read_at = 0.0
        self._outage = Outage(log, f"reading from the {tier.name} tier", "hits are shorter")

    @property
    def used_bytes(self) -> int:
        return self.state.used_bytes

    @property
    def is_quiescent(self) -> bool:
        return not self._reading and self.queue.busy_since is None

    @property
    def queued_bytes(self) -> tuple[int, int]:
        return self._reading_bytes, self.queue.overdue_bytes

    @property
    def reads_end_at(self) -> float:
        """Infinity while any is under way."""
        return math.inf if self._reading else self._read_at + _READ_PAUSE_SECONDS

    def read_ahead_chunks(self, size_bytes: int) -> int:
        return default_read_ahead_chunks(size_bytes)

    def start_reads(self, reads: Sequence[ChunkRead]) -> list[ReadGroup]:
        groups = []
        for positions, started in self.tier.start_reads([(c.info, into) for c, into in reads]):
            chunks = [reads[at][0] for at in positions]
            task = asyncio.create_task(self._finish_reads(asyncio.wrap_future(started), chunks))
            self._reading[task] = chunks
            self._reading_bytes += sum(chunk.info.size_bytes for chunk in chunks)
            groups.append(ReadGroup(positions, task))
        return groups

    async def _finish_reads(self, reading: Reading, chunks: list[Chunk]) -> list[bool]:
        try:
            errors = await self._await_reads(reading, chunks)
        finally:
            del self._reading[cast("asyncio.Task[list[bool]]", asyncio.current_task())]
            self._read_at = time.monotonic()
            self._reading_bytes -= sum(chunk.info.size_bytes for chunk in chunks)
            if not self._reading and (self.queue or self.deletes):
                self.queue.has_work.set()
        name = self.tier.name
        if not (failed := [one for one in zip(chunks, errors, strict=True) if one[1]]):
            self._outage.succeeded()
        elif not is_logged(first := failed[0][1]):
            self._outage.failed(str(first))
        for chunk, error in failed:
            if isinstance(error, ChunkLost):
                self._counters[f"damaged_chunks.{name}"] += 1
                with self._placement.losing_to("damaged"):
                    self.remove(chunk)
            else:
                self._counters[f"failed_reads.{name}"] += 1
        return [error is None for error in errors]

    async def _await_reads(
        self, reading: Reading, chunks: Sequence[Chunk]
    ) -> list[TierError | None]:
        return await reading

    def add(self, run: Sequence[Chunk]) -> None:
        """The tier now holds the chunks."""
        self.queue.stored(run)
        self._placement.add_run(run, self.state, self.tier.footprint(run[0].info.size_bytes))

    def _unindex(self, run: Sequence[Chunk]) -> None:
        self._placement.remove_run(run, self.state, self.tier.footprint(run[0].info.size_bytes))

    def remove(self, chunk: Chunk) -> None:
        self.remove_run((chunk,))

    def remove_run(self, run: Sequence[Chunk]) -> None:
        if self.state.holds(run[0]):
            self._unindex(run)
            for chunk in reversed(run):
                self.deletes.add(chunk.info.key)

    def is_idle(self, chunk: Chunk) -> bool:
        """Whether no write that is under way continues the chunk."""
        return all(other.parent is not chunk for other in self.queue.writing)

    def evict(self, chunk: Chunk) -> bool:
        """As `Pool.evict`. There is never anything to wait for."""
        self._evict_run((chunk,))
        return True

    def _evict_run(self, run: Sequence[Chunk]) -> None:
        self._counters[f"evicted_chunks.{self.state.name}"] += len(run)
        self._unindex(run)
        for chunk in reversed(run):
            self.deletes.add(chunk.info.key)
            if chunk.tiers:
                self.queue.evicted(chunk)

    def drop(self, chunk: Chunk) -> None:
        """A shared tier keeps its copy, for the others."""
        if self.state.holds(chunk):
            self._unindex((chunk,))
            if not self.is_shared:
                self.discard(chunk.info)

    def discard(self, info: ChunkInfo) -> None:
        """Delete what is not indexed. If there are many such, `finish_deletes` does not wait."""
        self.deletes.defer(info.key, self.tier.footprint(info.size_bytes))

    def erase_run(self, run: Sequence[Chunk]) -> None:
        """Delete chunks that it holds, so that they stay gone after a restart."""
        infos = [chunk.info for chunk in reversed(run)]
        self._unindex(run)
        self.deletes.erase(infos)

    def erase(self, infos: Sequence[ChunkInfo]) -> None:
        """The same for chunks that the index does not place here."""
        if not self._has_unseen_chunks:
            infos = [info for info in infos if info.key in self.deletes]
        if infos:
            self.deletes.erase(infos)

    @property
    def _has_unseen_chunks(self) -> bool:
        """Whether it may hold chunks that the index does not know of."""
        return self.is_shared

    async def finish_deletes(self) -> None:
        """Raises only if a delete fails. A full disk refuses writes, and deletes all the same."""
        await self.deletes.log.sync()
        await self.deletes.finish()

    async def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        with contextlib.suppress(TierError):
            for at in range(0, len(keys), _TOUCHED_KEYS):
                await self.in_order(self.tier.touch, keys[at : at + _TOUCHED_KEYS], used_at)

    def in_order(self, call: Callable[..., _Result], *arguments: object) -> asyncio.Future[_Result]:
        """Make a blocking call, after every change to the tier that has begun."""
        return asyncio.get_running_loop().run_in_executor(self._writer, call, *arguments)

    def close(self) -> None:
        self.deletes.log.close()
        self._writer.shutdown()
        self.tier.close()

    # The rest is for recovery and the `WriteBack`. What waits for the tier may raise `TierError`.

    def resume(self, recovered: Iterable[Chunk]) -> None:  # noqa: B027
        """Queue again those of a faster tier's chunks that an earlier run had yet to write here."""

    async def before_batch(self) -> Sequence[Chunk]:
        """A shared tier settles `is_known_absent` for the head of its queue, and gives the rest."""
        return ()

    def ends_batch(self, chunks: int, batch_bytes: int, size_bytes: int) -> bool:
        """Whether to stop at so many chunks. One more of `size_bytes` makes `batch_bytes`."""
        return batch_bytes > self.queue.batch_bytes

    async def after_batch(self) -> None:  # noqa: B027
        pass

    async def after_flush(self, began_at: float) -> None:  # noqa: B027
        """All that was queued at this Unix time has been written."""

    @abstractmethod
    def make_room(self, chunk: Chunk, batch_bytes: int) -> bool:
        """Whether the batch, which with this chunk has so many bytes, now fits."""

    @abstractmethod
    async def free_more(self, chunks: Sequence[Chunk]) -> bool:
        """The chunks did not fit, although the accounts had room. Says whether to try again."""

    async def delete(self, keys: Sequence[bytes], known: Sequence[ChunkInfo]) -> None:
        await self._reads_over(keys)
        await self.in_order(self.tier.delete, keys)

    async def _reads_over(self, keys: Sequence[bytes]) -> None:
        wanted = set(keys)
        busy = [
            reading
            for reading, chunks in self._reading.items()
            if any(chunk.info.key in wanted for chunk in chunks)
        ]
        if busy:
            await asyncio.wait(busy)
