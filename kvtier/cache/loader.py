"""Reads chunks into host pages, each from the fastest tier that can give it."""

import asyncio
import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress

from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.base import MIN_READ_AHEAD_CHUNKS, ChunkSource, ReadsHang
from kvtier.cache.pool import HostPool
from kvtier.memory.pages import Nodes, PageRef, Scratch
from kvtier.policy.index import Chunk, TierState, runs_of
from kvtier.tiers.base import Buffers
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)


class Load:
    """A read into host pages. It can't be called back, and keeps its pages until it is done."""

    __slots__ = ("chunk", "is_done", "listeners", "pages", "tier", "untried")

    def __init__(self, chunk: Chunk, pages: PageRef, untried: int) -> None:
        """`pages` is a reference of its own."""
        self.chunk = chunk
        self.pages = pages
        self.untried = untried
        """The bits of the tiers that it may still ask."""
        self.is_done = False
        self.tier: str | None = None
        """The tier that served it, if one could."""
        self.listeners: list[Callable[[], None]] = []

    async def wait(self) -> bool:
        """Says whether the pages hold the chunk."""
        if not self.is_done:
            done = asyncio.Event()
            self.listeners.append(done.set)
            await done.wait()
        return self.tier is not None


class ChunkLoader:
    """The loads that start in one turn of the loop reach each tier as one batch."""

    def __init__(
        self, host: HostPool, sources: Sequence[ChunkSource], queues: Sequence[WriteQueue]
    ) -> None:
        self.host = host
        self._sources = {source.state.bit: source for source in sources}
        self._source_bits = sum(self._sources)
        self._queues = queues
        self._loads: dict[Chunk, Load] = {}
        """Those whose chunks stay in the host tier afterwards. Anyone may join them."""
        self._unsent: list[Load] = []

    @property
    def is_quiescent(self) -> bool:
        is_loading = self._loads or self._unsent
        return not is_loading and all(source.is_quiescent for source in self._sources.values())

    def loading(self, chunk: Chunk) -> Load | None:
        return self._loads.get(chunk)

    def load(self, chunk: Chunk, pages: PageRef) -> Load:
        """Start to read the chunk into the pages, unless another read has started meanwhile."""
        if (load := self._loads.get(chunk)) is None:
            load = self._loads[chunk] = self._send(Load(chunk, pages.share(), self._source_bits))
        return load

    def load_run(self, run: Sequence[Chunk], pages: PageRef) -> list[Load]:
        """As `load`, for chunks of which none is `loading`."""
        bits = self._source_bits
        loads = [Load(chunk, pages.select((at,)), bits) for at, chunk in enumerate(run)]
        self._loads.update(zip(run, loads, strict=True))
        self._send(loads[0])
        self._unsent += loads[1:]
        return loads

    def read_ahead_chunks(self, chunk: Chunk) -> int:
        """How many reads of such chunks one restore should have under way."""
        bits = chunk.tiers & self._source_bits
        if source := self._sources.get(bits & -bits):
            return source.read_ahead_chunks(chunk.info.size_bytes)
        return MIN_READ_AHEAD_CHUNKS

    def views(self, pages: PageRef) -> Buffers:
        if isinstance(pages, Scratch):
            return [pages.buffer]
        return [self._arena[offset : offset + size_bytes] for offset, size_bytes in pages.runs]

    def views_by_chunk(self, pages: PageRef) -> Sequence[Buffers]:
        return pages.cut(self._arena)

    @cached_property
    def _arena(self) -> memoryview:
        return self.host.arena.buffer

    def _send(self, load: Load) -> Load:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._dispatch)
        self._unsent.append(load)
        return load

    def _dispatch(self) -> None:
        unsent, self._unsent = self._unsent, []
        batches: defaultdict[int, list[Load]] = defaultdict(list)
        for load in unsent:
            bits = load.chunk.tiers & load.untried
            fastest = bits & -bits
            load.untried &= -2 * fastest
            batches[fastest].append(load)
        lost = batches.pop(0, [])
        for bit, loads in batches.items():
            source = self._sources[bit]
            reads = [(load.chunk, self.views(load.pages)) for load in loads]
            try:
                groups = source.start_reads(reads)
            except Exception:
                log.exception("reads from the %s tier could not start", source.state.name)
                for load in loads:
                    load.pages.share()  # For good: some of the reads may have begun.
                lost += loads
                continue
            for positions, are_filled in groups:
                group = [loads[at] for at in positions]
                are_filled.add_done_callback(partial(self._on_read, source.state, group))
        for load in lost:
            self._finish(load, None)

    def _on_read(
        self, tier: TierState, group: Sequence[Load], reading: asyncio.Future[list[bool]]
    ) -> None:
        if reading.cancelled():
            return  # The daemon is stopping.
        if isinstance(error := reading.exception(), ReadsHang):
            self._abandon(group, error)
            return
        if error:
            log.error("a read from the %s tier failed", tier.name, exc_info=error)
        are_filled = [False] * len(group) if error else reading.result()
        self._keep(list(compress(group, are_filled)), tier)
        for load, is_filled in zip(group, are_filled, strict=True):
            if is_filled:
                self._finish(load, tier)
            else:
                self._send(load)

    def _abandon(self, group: Sequence[Load], hang: ReadsHang) -> None:
        """No other tier may fill these pages, and nothing may reuse them, while the reads hang."""
        for load in group:
            hang.ended.add_done_callback(partial(_release, load.pages.share()))
            self._finish(load, None)

    def _keep(self, filled: Sequence[Load], source: TierState) -> None:
        """Put the chunks in the host tier. One that was dropped meanwhile is only handed over."""
        loads = self._loads
        kept = [it.chunk for it in filled if loads.get(it.chunk) is it and source.holds(it.chunk)]
        for run in runs_of(kept) if self.host.keeps_chunks else ():
            if not self.host.state.holds(run[0]):
                with PageRef.join([loads[chunk].pages for chunk in run]) as pages:
                    self.host.publish(run, pages)
            for queue in self._queues:
                if queue.tier.bit < source.bit:
                    queue.offer_run(run)

    def _finish(self, load: Load, source: TierState | None) -> None:
        if self._loads.get(load.chunk) is load:
            del self._loads[load.chunk]
        load.pages.release()
        load.is_done, load.tier = True, source.name if source else None
        while load.listeners:
            load.listeners.pop()()

    def demote(self, chunk: Chunk) -> bool:
        """Start to copy a chunk from a GPU to the host tier. Says whether that is under way."""
        host = self.host
        is_due = host.keeps_chunks and chunk not in self._loads and not host.state.holds(chunk)
        if is_due and (pages := host.take(chunk)) is not None:
            with pages:
                self.load(chunk, pages)
        return chunk in self._loads

    async def bring(self, chunks: Sequence[Chunk], deadline: Deadline, nodes: Nodes = ()) -> None:
        """Load the chunks into the host tier, as far as there is room for all of them at once."""
        host, loads = self.host, deque[Load]()
        async with host.batch_lock, contextlib.AsyncExitStack() as pins:
            for pages in filter(None, map(host.pin, chunks)):
                pins.enter_context(pages)
            for chunk in chunks:
                if chunk.tiers and not host.state.holds(chunk):
                    if (reserved := await host.reserve(chunk, deadline, nodes=nodes)) is None:
                        break
                    loads.append(self.load(chunk, pins.enter_context(reserved)))
                    while len(loads) >= self.read_ahead_chunks(chunk):
                        await loads.popleft().wait()
            for load in loads:
                await load.wait()

    async def stage(self, chunk: Chunk) -> PageRef | None:
        """Host memory with the chunk's bytes, for a move to another tier.

        It never waits for pages, since those who are waiting may be waiting for its caller.
        """
        if (pages := self.host.pin(chunk)) is not None:
            return pages
        with self.host.take(chunk) or Scratch(chunk.info.size_bytes) as pages:
            return pages.share() if await self.read(chunk, pages, self._source_bits) else None

    async def read(self, chunk: Chunk, pages: PageRef, tier_bits: int) -> bool:
        """Fill the pages from one of these tiers, for the caller alone."""
        return await self._send(Load(chunk, pages.share(), tier_bits)).wait()


def _release(pages: PageRef, _: object) -> None:
    pages.release()
