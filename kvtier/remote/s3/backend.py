"""The S3 tier as a backend. Other daemons change it too, so its state may be out of date."""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from kvtier.cache import Backend
from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Unavailable
from kvtier.policy.index import Chunk
from kvtier.policy.placement import PlacementIndex
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.upload_mark import UploadMark
from kvtier.tiers.s3 import S3Tier
from kvtier.tiers.s3.tier import Collected
from kvtier.wire.deadline import Deadline

MAX_PROBES = 64
# How long a chunk is assumed to be there. That bounds the index, and what a stale entry can cost.
_ASSUMED_SECONDS = 600.0
_MAX_ASSUMED = 2**18
_MARK_SECONDS = 5.0
# A save uses its chunks when it begins, and queues the last of them within about this long.
_SAVE_SECONDS = 10.0
_PROBE_SECONDS = 2.0


class S3Backend(Backend):
    """It never evicts: `S3Tier.collect` keeps the quota for all daemons."""

    is_shared = True

    def __init__(
        self,
        tier: S3Tier,
        queue: WriteQueue,
        placement: PlacementIndex,
        counters: Counter[str],
        calls: BucketCalls,
        mark: UploadMark,
        collection: Callable[[], Callable[[], Collected]],
    ) -> None:
        """`collection` gives a call of `S3Tier.collect`, under the rules that hold now."""
        super().__init__(tier, queue, placement, counters)
        self.s3 = tier
        self.mark = mark
        self._calls = calls
        self._collection = collection
        self._collector = ThreadPoolExecutor(1, "kvtier-s3-collect")
        self._assumed_at: OrderedDict[Chunk, float] = OrderedDict()

    @property
    def used_bytes(self) -> int:
        return self.s3.used_bytes

    def add(self, run: Sequence[Chunk]) -> None:
        if not self.state.holds(run[0]):
            super().add(run)
            self._assumed_at.update(dict.fromkeys(run, time.monotonic()))

    def assume_present(self, chunk: Chunk) -> None:
        """The bucket holds the chunk. One that is being written is added when that ends."""
        if chunk not in self.queue.writing:
            self.add((chunk,))

    def _unindex(self, run: Sequence[Chunk]) -> None:
        for chunk in run:
            del self._assumed_at[chunk]
        super()._unindex(run)

    async def expire_assumed(self) -> None:
        cutoff = time.monotonic() - _ASSUMED_SECONDS
        while self._assumed_at:
            for chunk, assumed_at in list(islice(self._assumed_at.items(), 1000)):
                if assumed_at > cutoff and len(self._assumed_at) <= _MAX_ASSUMED:
                    return
                self.drop(chunk)
            await asyncio.sleep(0)

    async def probe(self, infos: Sequence[ChunkInfo], deadline: Deadline) -> dict[ChunkInfo, bool]:
        """Whether the bucket has each chunk. Empty if it does not answer soon."""
        finding = self._calls.try_for(self._calls.run(self.s3.find, infos), deadline)
        return await self._unless_deleted(infos, finding)

    async def _unless_deleted(
        self, infos: Sequence[ChunkInfo], finding: Awaitable[list[bool] | None]
    ) -> dict[ChunkInfo, bool]:
        """A chunk that is deleted while it is asked about has no answer."""
        with self.deletes.deleted.watching() as deleted:
            found = zip(infos, await finding or (), strict=False)
        return {
            info: is_there and info.key not in self.deletes
            for info, is_there in found
            if info.key not in deleted
        }

    async def find_indexed(self, chunks: Sequence[Chunk]) -> None:
        """Look for chunks whose only other copy has just failed."""
        for at in range(0, len(chunks), MAX_PROBES):
            batch = {chunk.info: chunk for chunk in chunks[at : at + MAX_PROBES]}
            found = await self.probe([*batch], Deadline.after(_PROBE_SECONDS))
            for info, chunk in batch.items():
                # One that is in no tier by now has been dropped meanwhile.
                if found.get(info) and chunk.tiers:
                    self.assume_present(chunk)

    def resume(self, recovered: Iterable[Chunk]) -> None:
        for chunk in recovered:
            if chunk.used_at >= self.mark.at:
                self.queue.put_last(chunk)

    async def before_batch(self) -> Sequence[Chunk]:
        """Upload nothing that another daemon, or an earlier run, has put there."""
        queued = self.queue.queued
        unasked = [
            c for c, write in islice(queued.items(), MAX_PROBES) if not write.is_known_absent
        ]
        infos = [chunk.info for chunk in unasked]
        found = await self._unless_deleted(infos, self.in_order(self.s3.find, infos))
        for chunk in unasked:
            if chunk in queued and found.get(chunk.info):
                self.add((chunk,))
            elif chunk in queued:
                self.queue.own_write(chunk).is_known_absent = True
        return [chunk for chunk in unasked if self.state.holds(chunk)]

    async def after_batch(self) -> None:
        at = time.time() - self.queue.waited_seconds - _SAVE_SECONDS
        if at > self.mark.at + _MARK_SECONDS:
            await self.mark.move(at)

    async def after_flush(self, began_at: float) -> None:
        await self.mark.move(began_at)

    def make_room(self, chunk: Chunk, batch_bytes: int) -> bool:
        return batch_bytes <= self.state.capacity_bytes

    async def free_more(self, chunks: Sequence[Chunk]) -> bool:
        await self.collect()
        return True

    async def finish_deletes(self) -> None:
        """While the bucket fails, the deletes stay queued, and nobody waits for them."""
        await self.deletes.log.sync()
        if not self.queue.breaker.is_tripped:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(5.0):
                    await super().finish_deletes()

    async def delete(self, keys: Sequence[bytes], known: Sequence[ChunkInfo]) -> None:
        """By name, since in an outage or after a restart nobody knows which the bucket has."""
        await self.in_order(self.s3.remember, *known)
        await super().delete(keys, known)

    async def purge(self, namespaces: Collection[bytes]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._collector, self.s3.purge, namespaces)

    async def collect(self) -> bool:
        """Collect the range of the bucket that is most due. False if none is."""
        loop = asyncio.get_running_loop()
        collected = await loop.run_in_executor(self._collector, self._collection())
        self._counters["evicted_chunks.s3"] += collected.chunks
        for chunk in filter(None, map(self._placement.index.get, collected.forgotten)):
            self.drop(chunk)
        return collected.ranges > 0

    def close(self) -> None:
        super().close()
        self._collector.shutdown()
