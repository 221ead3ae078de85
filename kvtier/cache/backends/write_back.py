"""Carries out one backend's queued writes and deletes, in batches."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from kvtier.cache.backends.backend import Backend
from kvtier.cache.backends.write_limit import WriteLimit
from kvtier.cache.backends.write_queue import BATCH_CHUNKS, Demand, Write
from kvtier.cache.loader import ChunkLoader
from kvtier.core.errors import Unavailable
from kvtier.eventloop.slices import Pacer, in_slices
from kvtier.memory.pages import PageRef
from kvtier.policy.costs.model import Costs
from kvtier.policy.index import Chunk, runs_of
from kvtier.policy.placement import PlacementIndex
from kvtier.threads.outage import Outage
from kvtier.tiers.base import Buffers, TierError, TierFull, is_logged

log = logging.getLogger(__name__)

_FLUSH_CHUNKS = 4096
_FULL_RETRIES = 3
# How long a write that somebody waits for gives way to reads. It is well within their patience.
_URGENT_COURTESY_SECONDS = 0.5
# The loop serves calls after so many chunks. One that the policy is asked about counts as several.
_SLICE_COST, _DECISION_COST = 128, 8


@dataclass
class _Batch:
    taken: list[Chunk] = field(default_factory=list)
    """Those that were declined too."""
    buffers: dict[Chunk, Buffers] = field(default_factory=dict)
    pins: list[PageRef] = field(default_factory=list)
    size_bytes: int = 0


class WriteBack:
    """One task makes every change to the tier, so that changes happen in order."""

    def __init__(
        self,
        backend: Backend,
        loader: ChunkLoader,
        placement: PlacementIndex,
        costs: Costs,
        counters: Counter[str],
        limit: WriteLimit | None,
        on_settled: Callable[[Iterable[Chunk]], None],
    ) -> None:
        """`on_settled` is told of the chunks that wait for this tier no longer."""
        self.backend = backend
        self._tier, self._queue, self._deletes = backend.tier, backend.queue, backend.deletes
        self._loader = loader
        self._placement = placement
        self._costs = costs
        self._counters = counters
        self._limit = limit
        self._on_settled = on_settled
        self._stepped = asyncio.Event()
        self._step_ended_at = 0.0
        self._failures = 0
        self._outage = Outage(log, f"writing to the {self._tier.name} tier", "it will be retried")

    async def write_through(self, chunks: Sequence[Chunk], demand: Demand) -> None:
        """Write the chunks now, as far as there is room. Raises if the tier fails."""
        for chunk in chunks:
            self._queue.offer(chunk)
            if chunk in self._queue.queued:
                write = self._queue.own_write(chunk)
                write.demand = max(write.demand, demand)
        await self._finish_writes(chunks)

    async def flush(self) -> None:
        """Wait for the writes and deletes that are pending now. Raises if the tier fails."""
        began_at = time.time()
        self._deletes.log.write()
        with self.flushing():
            await self._finish_writes([*self._queue.writing, *self._queue.queued])
        # Not the backend's `finish_deletes`, which spares a caller the wait for a failing bucket.
        await self._deletes.log.sync()
        await self._deletes.finish()
        await self.backend.after_flush(began_at)

    def flushing(self) -> contextlib.AbstractContextManager[None]:
        return self._limit.flushing() if self._limit else contextlib.nullcontext()

    async def _finish_writes(self, chunks: Sequence[Chunk]) -> None:
        """A part at a time and in their order, so that a stop halfway leaves heads on the tier."""
        queue, failures = self._queue, self._failures
        async for at in in_slices(range(0, len(chunks), _FLUSH_CHUNKS)):
            part = chunks[at : at + _FLUSH_CHUNKS]
            queue.hurry(part)
            for chunk in part:
                while queue.is_pending(chunk):
                    await self._stepped.wait()
                    if self._failures != failures:
                        reason = queue.breaker.last_failure
                        raise Unavailable(f"the {self._tier.name} tier fails: {reason}")

    async def run(self) -> None:
        queue = self._queue
        while True:
            queue.has_work.clear()
            if (due_at := self._due_at()) > time.monotonic():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(None if due_at == math.inf else due_at):
                        await queue.has_work.wait()
                continue
            queue.busy_since, queue.is_urgent = time.monotonic(), False
            try:
                await self._step()
                queue.breaker.succeeded()
                self._outage.succeeded()
            except TierError as error:
                self._fail(error)
            queue.busy_since, self._step_ended_at = None, time.monotonic()
            self._stepped.set()
            self._stepped.clear()
            await asyncio.sleep(0)

    def _fail(self, error: TierError) -> None:
        self._queue.breaker.failed(str(error))
        if not is_logged(error):
            self._outage.failed(str(error))
        self._failures += 1
        self._counters[f"failed_writes.{self._tier.name}"] += 1
        self._on_settled(())

    def _due_at(self) -> float:
        due_at = 0.0 if self._deletes else self._write_due_at()
        if not self._queue.is_urgent:
            courtesy_ends_at = self._step_ended_at + _URGENT_COURTESY_SECONDS
            due_at = max(due_at, min(self.backend.reads_end_at, courtesy_ends_at))
        if wait_seconds := self._queue.breaker.wait_seconds:
            due_at = max(due_at, time.monotonic() + wait_seconds)
        return due_at

    def _write_due_at(self) -> float:
        return self._queue.due_at(is_reading=self.backend.reads_end_at == math.inf)

    async def _step(self) -> None:
        self._deletes.expedite_batch()
        await self._deletes.drain(self.backend.delete)
        if found := await self.backend.before_batch():
            self._on_settled(found)
        batch = _Batch()
        try:
            await self._take_batch(batch)
            if batch.buffers:
                await self._write(batch)
        finally:
            for pages in batch.pins:
                pages.release()
            self._on_settled(batch.taken)
        await self.backend.after_batch()

    async def _take_batch(self, batch: _Batch) -> None:
        queue, pacer, has_room = self._queue, Pacer(_SLICE_COST), True
        while len(batch.taken) < BATCH_CHUNKS and self._write_due_at() <= time.monotonic():
            chunk, write = next(iter(queue.queued.items()))
            size_bytes, count = self._tier.footprint(chunk.info.size_bytes), len(batch.buffers)
            with_it = batch.size_bytes + size_bytes
            is_unchecked = self.backend.is_shared and not write.is_known_absent
            if is_unchecked or (count and self.backend.ends_batch(count, with_it, size_bytes)):
                break
            write = queue.begin(chunk)
            batch.taken.append(chunk)
            pages = None
            is_wanted = self._wants(chunk, write, batch.size_bytes)
            if is_wanted and self.backend.make_room(chunk, with_it):
                pages = await self._loader.stage(chunk)
            if pages is not None:
                batch.pins.append(pages)
                batch.buffers[chunk], batch.size_bytes = self._loader.views(pages), with_it
                has_room = has_room and self._take_followers(chunk, batch)
            elif chunk in queue.writing:
                queue.decline(chunk)
                self._counters[f"declined_chunks.{self._tier.name}"] += 1
            await pacer.did(_DECISION_COST + len(batch.buffers) - count)

    def _take_followers(self, leader: Chunk, batch: _Batch) -> bool:
        """Add those that need no decision of their own. False if the tier had no room for them."""
        queue, backend, host = self._queue, self.backend, self._loader.host
        if backend.is_shared or leader not in queue.writing or not host.state.holds(leader):
            return True
        size_bytes = self._tier.footprint(leader.info.size_bytes)
        # The batch's last few chunks are left to `ends_batch`.
        count = min(_SLICE_COST, BATCH_CHUNKS - len(batch.taken))
        count = min(count, (queue.batch_bytes - batch.size_bytes) // size_bytes - backend.drives)
        most_bytes = batch.size_bytes + count * size_bytes
        if count <= 0 or (self._limit and not self._limit.has_plenty(most_bytes)):
            return True
        if not (run := queue.begin_followers(leader, count)):
            return True
        if not backend.make_room(run[-1], batch.size_bytes + len(run) * size_bytes):
            for chunk in reversed(run):
                queue.put_first(chunk)
            return False
        batch.taken += run
        batch.size_bytes += len(run) * size_bytes
        pages = host.pin_run(run)
        assert pages is not None
        batch.pins.append(pages)
        batch.buffers.update(zip(run, self._loader.views_by_chunk(pages), strict=True))
        return True

    def _wants(self, chunk: Chunk, write: Write, batch_bytes: int) -> bool:
        if write.demand is Demand.NOBODY:
            return True
        limit, parent = self._limit, self._queue.declined_parent(chunk)
        if limit and parent and self._queue.is_over_budget(parent):
            limit.decline_with_parent(chunk, write)
            return False
        is_wanted = write.demand > Demand.POLICY or (
            not parent and self._placement.wants(chunk, self._queue.tier, time.time())
        )
        return is_wanted and (not limit or limit.allows(chunk, write, batch_bytes))

    async def _write(self, batch: _Batch) -> None:
        queue, size_bytes = self._queue, batch.size_bytes
        if self._limit:
            await self._limit.reserve(size_bytes)
        try:
            await self._write_evicting(batch.buffers, size_bytes)
        except TierError as error:
            # Some of them may be there. A full tier is not tried again, or it would be emptied.
            is_full = isinstance(error, TierFull)
            for chunk in reversed([*queue.writing]):
                if is_full or not self.backend.is_shared:
                    self._deletes.add(chunk.info.key)
                (queue.decline if is_full else queue.put_first)(chunk)
            raise
        if self._limit:
            self._limit.spend(size_bytes)
        counter = f"written_bytes.{self._tier.name}"
        while queue.writing:
            for run in runs_of(islice(queue.writing, _SLICE_COST)):
                self.backend.add(run)
                self._counters[counter] += run[0].info.size_bytes * len(run)
            await asyncio.sleep(0)

    async def _write_evicting(self, batch: dict[Chunk, Buffers], footprint_bytes: int) -> None:
        for attempt in range(_FULL_RETRIES + 1):
            await self._delete_first(batch, footprint_bytes)
            if not (chunks := [*self._queue.writing]):
                return
            items = [(chunk.info, batch[chunk]) for chunk in chunks]
            used_at, began_at = max(map(attrgetter("used_at"), chunks)), time.monotonic()
            try:
                await self.backend.in_order(self._tier.write, items, used_at)
            except TierFull:
                left = [*self._queue.writing]
                if attempt == _FULL_RETRIES or (left and not await self.backend.free_more(left)):
                    raise
            else:
                size_bytes = sum([info.size_bytes for info, _ in items])
                self._costs.observe_write(self._tier.name, size_bytes, time.monotonic() - began_at)
                return

    async def _delete_first(self, batch: Collection[Chunk], size_bytes: int) -> None:
        """Delete what stands in the way: the batch's own keys, and what takes up its room."""
        tier, deletes = self._queue.tier, self._deletes
        while True:
            for chunk in batch if deletes.deferred_bytes else ():
                deletes.expedite(chunk.info.key)
            await deletes.drain(self.backend.delete)
            if deletes.deferred_bytes <= max(tier.capacity_bytes - tier.used_bytes - size_bytes, 0):
                return
            deletes.expedite_batch()
