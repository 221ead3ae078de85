"""Writes chunks behind to a slower tier, in batches, in order with its deletes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Sequence

from kvtier.cache.backends.backend import Pace, SlowTier, Stager
from kvtier.cache.backends.disk import Room
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Unavailable
from kvtier.eventloop.slices import in_slices
from kvtier.eventloop.wait_queue import PATIENCE_SECONDS
from kvtier.memory.pages import PageRef
from kvtier.policy.index import Chunk, TierState
from kvtier.tiers.base import Buffers, Tier, TierError, TierFull

log = logging.getLogger(__name__)

_BATCH_CHUNKS = 256
_BATCH_KEYS = 4096
_FULL_RETRIES = 3
_RETRY_SECONDS = 1.0
# How long a write that somebody waits for gives way to reads. It is well within their patience.
_URGENT_COURTESY_SECONDS = 0.5


class Backing(SlowTier):
    """One task makes every change to the tier, so that changes happen in order."""

    def __init__(self, tier: Tier, state: TierState, keeper: Stager, pace: Pace) -> None:
        super().__init__(tier, state, keeper, pace)
        self.note = ""
        """Why the last change failed, if it did."""
        self._pace = pace
        self._room = Room(tier, state, self._placement, self._backlog, self.evict)
        self._stepped = asyncio.Event()
        self._step_began_at: float | None = None
        self._step_ended_at = 0.0
        self._is_needed = False
        """Whether someone waits for host pages that the next write will free."""
        self._retry_at = 0.0
        self._failures = 0

    @property
    def pending_writes(self) -> int:
        return len(self._backlog)

    @property
    def is_still(self) -> bool:
        return not self._reads and self._step_began_at is None

    @property
    def queued_bytes(self) -> tuple[int, int]:
        """What waits to be read, and about how much is overdue to be written."""
        return self._reads.size_bytes, self._backlog.overdue_bytes

    def is_pending(self, chunk: Chunk) -> bool:
        return chunk in self._backlog

    def offer(self, chunk: Chunk) -> None:
        """Write the chunk behind, if the policy wants it by then."""
        was_empty = not self._backlog.queue
        self._backlog.offer(chunk, self._pace.delay_seconds)
        if was_empty and self._backlog.queue:
            self._wake.set()

    def resume(self, recovered: Iterable[Chunk]) -> None:
        """Queue again those of a faster tier's chunks that an earlier run had yet to write here."""

    def rescue(self, chunk: Chunk) -> bool:
        """Write the chunk next, if that is worth waiting for. Says whether it is."""
        now = time.monotonic()
        is_stalled = now - (self._step_began_at or now) > PATIENCE_SECONDS / 2
        is_refused = self._backlog.is_hopeless(chunk)
        if self.state.holds(chunk) or is_refused or is_stalled or now < self._retry_at:
            return False
        # Its ancestors leave next, and go better in the same batch.
        node: Chunk | None = chunk
        size_bytes = 0
        while (
            node
            and size_bytes < self._pace.batch_bytes
            and (node is chunk or node in self._backlog.queue)
        ):
            if node not in self._backlog.writing:
                self._backlog.put_first(node)
            size_bytes += max(node.info.size_bytes, self._pace.batch_bytes // _BATCH_CHUNKS)
            node = node.parent
        self._is_needed = True
        self._wake.set()
        return True

    async def write_now(self, chunks: Sequence[Chunk]) -> None:
        """An operator's order: as `write_through`, but beyond the write budget too."""
        with self.limit.exempting(chunks) if self.limit else contextlib.nullcontext():
            await self.write_through(chunks)

    async def write_through(self, chunks: Sequence[Chunk]) -> None:
        """Write the chunks, whatever the policy thinks of them, as far as room and budget go."""
        for chunk in chunks:
            self.offer(chunk)
        self._backlog.ordered.update(chunk for chunk in chunks if chunk in self._backlog.queue)
        await self._finish_writes(chunks)

    async def flush(self) -> None:
        """Wait for the writes and deletes that are pending now. Raises if the tier fails."""
        self.deletes.log.write()
        with self.flushing():
            await self._finish_writes([*self._backlog.writing, *self._backlog.queue])
        await self.finish_deletes()

    def flushing(self) -> contextlib.AbstractContextManager[None]:
        return self.limit.flushing() if self.limit else contextlib.nullcontext()

    async def _finish_writes(self, chunks: Sequence[Chunk]) -> None:
        """A part at a time and in their order, so that a stop halfway leaves heads on the tier."""
        failures = self._failures
        async for at in in_slices(range(0, len(chunks), _BATCH_KEYS)):
            part = chunks[at : at + _BATCH_KEYS]
            for chunk in reversed(part):
                if chunk in self._backlog.queue:
                    self._backlog.put_first(chunk)
            self._wake.set()
            for chunk in part:
                while self.is_pending(chunk):
                    await self._stepped.wait()
                    if self._failures != failures:
                        raise Unavailable(f"the {self.tier.name} tier fails: {self.note}")

    async def run(self) -> None:
        while True:
            self._wake.clear()
            wait_seconds = self._seconds_to_work()
            if wait_seconds is None or wait_seconds > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait_seconds):
                        await self._wake.wait()
                continue
            self._step_began_at, self._is_needed = time.monotonic(), False
            try:
                await self._step()
                self.note = ""
            except TierError as error:
                if not self.note:
                    log.error("the %s tier fails, and will be retried: %s", self.tier.name, error)
                self.note = str(error)
                self._failures += 1
                self._keeper.counters[f"failed_writes.{self.tier.name}"] += 1
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._keeper.settled(())
            self._step_began_at, self._step_ended_at = None, time.monotonic()
            stepped, self._stepped = self._stepped, asyncio.Event()
            stepped.set()
            await asyncio.sleep(0)

    def _seconds_to_work(self) -> float | None:
        if self.deletes:
            due_at = 0.0
        elif self._backlog.queue:
            due_at = self._backlog.due_at(
                next(iter(self._backlog.queue)), is_reading=bool(self._reads)
            )
        else:
            return None
        now = time.monotonic()
        if not self._is_needed:
            courtesy_ends_at = self._step_ended_at + _URGENT_COURTESY_SECONDS
            due_at = max(due_at, min(self._reads.over_at, courtesy_ends_at))
        return max(due_at, self._retry_at) - now

    async def _step(self) -> None:
        self.deletes.hasten_batch()
        await self._delete_doomed()
        taken: list[Chunk] = []
        try:
            with contextlib.ExitStack() as holds:
                batch = await self._take_batch(taken, holds)
                if batch:
                    await self._write(batch)
        finally:
            self._backlog.writing.clear()
            self._keeper.settled(taken)

    async def _take_batch(
        self, taken: list[Chunk], holds: contextlib.ExitStack
    ) -> dict[Chunk, PageRef]:
        batch: dict[Chunk, PageRef] = {}
        footprint_bytes = 0
        while self._backlog.queue and len(taken) < _BATCH_CHUNKS:
            chunk = next(iter(self._backlog.queue))
            with_it = footprint_bytes + self.tier.footprint(chunk.info.size_bytes)
            due_at = self._backlog.due_at(chunk, is_reading=bool(self._reads))
            if due_at > time.monotonic() or (batch and with_it > self._pace.batch_bytes):
                break
            if not self._may_take(chunk):
                break
            del self._backlog.queue[chunk]
            taken.append(chunk)
            self._backlog.writing.add(chunk)
            is_wanted = self._wants(chunk, footprint_bytes)
            pages = None
            if is_wanted and self._room.in_quota(chunk) and self._make_room(chunk, with_it):
                pages = await self._keeper.stage(chunk)
            if pages is not None:
                batch[chunk], footprint_bytes = holds.enter_context(pages), with_it
            elif chunk in self._backlog.writing:
                self._backlog.writing.remove(chunk)
                self._backlog.refuse(chunk)
                self._keeper.counters[f"declined_chunks.{self.tier.name}"] += 1
        return batch

    def _wants(self, chunk: Chunk, batch_bytes: int) -> bool:
        limit, parent = self.limit, self._backlog.refused_parent(chunk)
        if limit and parent and limit.declines_with(chunk, parent):
            return False
        is_wanted = chunk in self._backlog.ordered or (
            not parent and self._placement.wants(chunk, self.state, time.time())
        )
        return is_wanted and (not limit or limit.allows(chunk, batch_bytes))

    def _may_take(self, chunk: Chunk) -> bool:
        return True

    def _make_room(self, chunk: Chunk, size_bytes: int) -> bool:
        return self._room.in_tier(chunk, size_bytes)

    async def _write(self, batch: dict[Chunk, PageRef]) -> None:
        size_bytes = sum(self.tier.footprint(chunk.info.size_bytes) for chunk in batch)
        if self.limit:
            await self.limit.reserve(size_bytes)
        try:
            await self._write_evicting(batch, size_bytes)
        except TierError as error:
            # Some of them may be there. A full tier is not tried again, or it would be emptied.
            for chunk in reversed(batch):
                if chunk in self._backlog.writing and isinstance(error, TierFull):
                    self.cancel(chunk)
                    self._backlog.refuse(chunk)
                elif chunk in self._backlog.writing:
                    if not self.is_shared:
                        self.doom(chunk.info.key)
                    self._backlog.put_first(chunk)
            raise
        if self.limit:
            self.limit.spend(size_bytes)
        for chunk in batch:
            if chunk in self._backlog.writing:
                self._backlog.ordered.discard(chunk)
                self._backlog.refused.pop(chunk, None)
                self._add(chunk)
                self._keeper.counters[f"written_bytes.{self.tier.name}"] += chunk.info.size_bytes

    async def _write_evicting(self, batch: dict[Chunk, PageRef], footprint_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        for attempt in range(_FULL_RETRIES + 1):
            await self._clear_way(batch, footprint_bytes)
            chunks = [chunk for chunk in batch if chunk in self._backlog.writing]
            if not chunks:
                return
            items: list[tuple[ChunkInfo, Buffers]] = [
                (chunk.info, self._keeper.views(batch[chunk])) for chunk in chunks
            ]
            used_at = max(chunk.used_at for chunk in chunks)
            began_at = time.monotonic()
            try:
                await loop.run_in_executor(self._writer, self.tier.write, items, used_at)
            except TierFull:
                if attempt == _FULL_RETRIES or not await self._free_more(chunks):
                    raise
            else:
                size_bytes = sum(chunk.info.size_bytes for chunk in chunks)
                self._keeper.costs.observe_write(
                    self.tier.name, size_bytes, time.monotonic() - began_at
                )
                return

    async def _clear_way(self, batch: Collection[Chunk], size_bytes: int) -> None:
        """Delete what stands in the way: the batch's own keys, and what takes up its room."""
        while True:
            for chunk in batch:
                self.deletes.hasten(chunk.info.key)
            await self._delete_doomed()
            room_bytes = self.state.capacity_bytes - self.state.used_bytes - size_bytes
            if self.deletes.deferred_bytes <= max(room_bytes, 0):
                return
            self.deletes.hasten_batch()

    async def _free_more(self, chunks: Sequence[Chunk]) -> bool:
        """The chunks did not fit, although the accounts had room. Says whether to try again."""
        if self.deletes.deferred_bytes:
            # It is the file system that is full. What is discarded goes before what is of use.
            self.deletes.hasten_batch()
            return True
        state = self.state
        more_bytes = sum(self.tier.footprint(chunk.info.size_bytes) for chunk in chunks)
        more_bytes = min(more_bytes, state.used_bytes)
        free_bytes = state.capacity_bytes - state.used_bytes
        return more_bytes > 0 and self._make_room(chunks[0], free_bytes + more_bytes)
