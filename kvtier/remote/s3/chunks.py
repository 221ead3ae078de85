"""The S3 tier under the store. Other daemons change it too, so the tier is only a belief."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from kvtier.cache.backends import Backing, Pace, Stager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Unavailable
from kvtier.policy.index import Chunk, TierState
from kvtier.remote.s3.upload_mark import UploadMark
from kvtier.tiers.s3 import S3Tier

# After this long a belief is dropped. That bounds the index, and what a stale belief can cost.
_BELIEF_SECONDS = 600.0
_MAX_BELIEFS = 2**18
_MARK_SECONDS = 5.0
# A save uses its chunks when it begins, and queues the last of them within about this long.
_SAVE_SECONDS = 10.0
_CHECK_CHUNKS = 64
_READERS = 24


class SharedBacking(Backing):
    """It never evicts: `S3Tier.collect` keeps the quota for all daemons."""

    is_shared = True
    max_queued_deletes = 2**17

    def __init__(self, tier: S3Tier, state: TierState, keeper: Stager, pace: Pace) -> None:
        # A collection frees a tenth of the quota, and a batch must fit into that.
        batch_bytes = min(pace.batch_bytes, tier.capacity_bytes // 16)
        super().__init__(tier, state, keeper, Pace(pace.delay_seconds, batch_bytes, _READERS))
        self.s3 = tier
        self.ttl_seconds: float | None = None
        self.retired: Callable[[], set[bytes]] = set
        """Gives the keys of the namespaces that `collect` removes."""
        self._collector = ThreadPoolExecutor(1, "kvtier-s3-collect")
        self._believed_at: OrderedDict[Chunk, float] = OrderedDict()
        self._mark = UploadMark(keeper.journal)
        self._absent: set[Chunk] = set()
        """Queued chunks that the bucket was asked about."""

    @property
    def used_bytes(self) -> int:
        return self.s3.used_bytes

    def is_doomed(self, key: bytes) -> bool:
        return key in self.deletes

    def watching_deletes(self) -> contextlib.AbstractContextManager[set[bytes]]:
        """Around a question to the bucket, whose answer a delete may overtake."""
        return self.deletes.watching()

    def believe(self, chunk: Chunk) -> None:
        """The bucket holds the chunk."""
        self._backlog.queue.pop(chunk, None)
        self._backlog.ordered.discard(chunk)
        if not self.state.holds(chunk) and chunk not in self._backlog.writing:
            self._add(chunk)

    def let_go(self, chunk: Chunk) -> None:
        """Stop counting on the bucket for the chunk, and leave the bucket as it is."""
        if self.state.holds(chunk):
            self._take_off(chunk)

    def _add(self, chunk: Chunk) -> None:
        super()._add(chunk)
        self._believed_at[chunk] = time.monotonic()

    def _take_off(self, chunk: Chunk) -> None:
        del self._believed_at[chunk]
        super()._take_off(chunk)

    def cancel(self, chunk: Chunk) -> None:
        super().cancel(chunk)
        self._absent.discard(chunk)

    def resume(self, recovered: Iterable[Chunk]) -> None:
        for chunk in recovered:
            if chunk.used_at >= self._mark.at:
                self._backlog.put_last(chunk)

    async def run(self) -> None:
        if not self._mark.is_stored:
            await self._mark.move(self._mark.at)
        await super().run()

    async def flush(self) -> None:
        began_at = time.time()
        await super().flush()
        await self._mark.move(began_at)

    async def age_beliefs(self) -> None:
        cutoff = time.monotonic() - _BELIEF_SECONDS
        while self._believed_at:
            for chunk, believed_at in list(islice(self._believed_at.items(), 1000)):
                if believed_at > cutoff and len(self._believed_at) <= _MAX_BELIEFS:
                    return
                self.let_go(chunk)
            await asyncio.sleep(0)

    async def finish_deletes(self) -> None:
        """While the bucket fails, the deletes stay queued, and nobody waits for them."""
        await self.deletes.log.sync()
        if not self.note:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(5.0):
                    await super().finish_deletes()

    async def _step(self) -> None:
        """Upload nothing that another daemon, or an earlier run, has put there."""
        await self._delete_doomed()
        unasked = [
            chunk
            for chunk in islice(self._backlog.queue, _CHECK_CHUNKS)
            if chunk not in self._absent
        ]
        infos = [chunk.info for chunk in unasked]
        found = await asyncio.get_running_loop().run_in_executor(self._writer, self.s3.find, infos)
        for chunk, is_there in zip(unasked, found, strict=True):
            if chunk in self._backlog.queue and is_there and not self.is_doomed(chunk.info.key):
                self.believe(chunk)
                self._keeper.settled([chunk])
            elif chunk in self._backlog.queue:
                self._absent.add(chunk)
        await super()._step()
        at = time.time() - self._backlog.waited_seconds(self._pace.delay_seconds) - _SAVE_SECONDS
        if at > self._mark.at + _MARK_SECONDS:
            await self._mark.move(at)

    async def _delete(self, keys: Sequence[bytes], known: Sequence[ChunkInfo]) -> None:
        """By name, since in an outage or after a restart nobody knows which the bucket has."""
        await self._reads.wait_for(set(keys))

        def delete() -> None:
            for info in known:
                self.s3.remember(info)
            self.s3.delete(keys)

        await asyncio.get_running_loop().run_in_executor(self._writer, delete)

    def _may_take(self, chunk: Chunk) -> bool:
        is_asked = chunk in self._absent
        self._absent.discard(chunk)
        return is_asked

    def _make_room(self, chunk: Chunk, size_bytes: int) -> bool:
        return size_bytes <= self.state.capacity_bytes

    async def _free_more(self, chunks: Sequence[Chunk]) -> bool:
        await self.collect()
        return True

    async def collect(self) -> None:
        """List the bucket, and remove what is retired, expired or over the quota."""
        loop = asyncio.get_running_loop()
        collected = await loop.run_in_executor(
            self._collector, self.s3.collect, time.time(), self.ttl_seconds, self.retired()
        )
        self._keeper.counters["evicted_chunks.s3"] += collected.chunks
        for key in collected.forgotten:
            if (chunk := self._placement.index.get(key)) is not None:
                self.let_go(chunk)

    def close(self) -> None:
        super().close()
        self._collector.shutdown()
