"""The mover carries out the policy. Every move between tiers passes through host pages."""

import asyncio
import contextlib
import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from kvtier.cache.activity import Activity
from kvtier.cache.backends import Backing, Pace, Stager
from kvtier.cache.gpu import GpuPool
from kvtier.cache.lease_shares import LeaseShares
from kvtier.cache.pool import Pool
from kvtier.cache.uses import Uses
from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.eventloop.slices import in_slices
from kvtier.history.journal import Journal
from kvtier.memory.arena import Arena
from kvtier.memory.pages import PageRef, Scratch
from kvtier.policy.base import Policy
from kvtier.policy.costs import Costs
from kvtier.policy.index import Chunk, TierState, make_tier_states
from kvtier.policy.placement import PlacementIndex
from kvtier.tiers.base import Buffers, Tier
from kvtier.tiers.gpu import GpuTier
from kvtier.tiers.host import HostTier
from kvtier.wire.deadline import Deadline

READERS = 4
PEER = "peer"
_BATCH_BYTES = 64 * 2**20
# Each batch on a disk costs several syncs, during which a fast device idles.
_DISK_BATCH_BYTES = 128 * 2**20


MakeBacking = Callable[[Any, TierState, Stager, Pace], Backing]


class Source(Protocol):
    """Where chunks can be read from: a `Backing`, or other nodes, to which nothing is written."""

    state: TierState

    @property
    def is_still(self) -> bool: ...

    @property
    def queued_bytes(self) -> tuple[int, int]: ...

    def read(self, chunk: Chunk, into: Buffers) -> asyncio.Task[bool]: ...

    def let_go(self, chunk: Chunk) -> None: ...


class Load(NamedTuple):
    """A read into host pages that is under way."""

    pages: PageRef
    source: asyncio.Task[str | None]
    """Gives the name of the tier that served it, or None if none could. Never cancel it."""


class CacheManager:
    def __init__(
        self,
        gpus: Sequence[GpuTier],
        host: HostTier,
        slower: Sequence[tuple[Tier, MakeBacking]],
        make_policy: Callable[[Sequence[TierState]], Policy],
        costs: Costs,
        journal: Journal,
        *,
        write_delay_seconds: float,
        host_keeps: bool,
        has_peers: bool = False,
    ) -> None:
        """Without `host_keeps`, host pages only carry chunks to and from the slower tiers.

        `has_peers` puts a tier before the last tier's, for `add_source`.
        """
        tiers: list[Tier] = [*gpus, host, *dict(slower)]
        capacities = [(tier.name, tier.capacity_bytes) for tier in tiers]
        if has_peers:
            capacities.insert(-1, (PEER, 0))
        tier_states = make_tier_states(capacities)
        self.placement = PlacementIndex(tier_states, make_policy(tier_states))
        self.costs = costs
        self.journal = journal
        self.counters: Counter[str] = Counter()
        self.activity = Activity()
        self.host_keeps = host_keeps
        self._host_tier = host
        unused = (state for state in tier_states if state.name != PEER)
        self.gpus = {tier.handle.uuid: GpuPool(tier, next(unused), self) for tier in gpus}
        self.host = Pool(host, next(unused), self)
        self.pools = [*self.gpus.values(), self.host]

        def pace(tier: Tier) -> Pace:
            batch_bytes = _DISK_BATCH_BYTES if tier.name == "disk" else _BATCH_BYTES
            return Pace(write_delay_seconds, min(batch_bytes, host.capacity_bytes // 4), READERS)

        self.backings = [
            make(tier, state, self, pace(tier))
            for (tier, make), state in zip(slower, unused, strict=True)
        ]
        self._shared = [backing for backing in self.backings if backing.is_shared]
        self.local_tiers = ~sum(backing.state.bit for backing in self._shared)
        """The bits of the tiers that only this daemon changes."""
        self.on_lost: Callable[[Chunk], None] = lambda chunk: None
        self.holders: list[Pool | Backing] = [*self.pools, *self.backings]
        self._sources: list[Source] = [*self.backings]
        self._loads: dict[Chunk, Load] = {}
        self.uses = Uses(self.backings)

    @property
    def arena(self) -> Arena:
        return self._host_tier.arena

    def share_leases(self) -> None:
        """Bound each tenant's leases in every pool."""
        for pool in self.pools:
            pool.lease_shares = LeaseShares(pool.tier.capacity_bytes, self.activity)

    def add_source(self, source: Source) -> None:
        self._sources = sorted([*self._sources, source], key=lambda one: one.state.bit)
        self.local_tiers &= ~source.state.bit

    def recover(self, is_live: Callable[[bytes], bool]) -> set[bytes]:
        """Index what an earlier run left in live namespaces, and give those. Delete the rest."""
        index, namespaces = self.placement.index, set()
        for backing in self.backings:
            found: list[Chunk] = []
            last, has_deletes = None, bool(backing.deletes)
            for info, used_at in backing.tier.scan():
                if has_deletes and info.key in backing.deletes:
                    continue
                if last is None or last.info.key != info.parent:
                    last = index.get(info.parent)
                if last is not None:
                    found.append(last := index.insert_under(last, info, used_at))
                elif not info.start and is_live(info.namespace):
                    found.append(last := index.insert(info, used_at))
                    namespaces.add(info.namespace)
                else:
                    backing.discard(info)
            self.placement.recover(found, backing.state, backing.tier.footprint)
            for shared in self._shared:
                shared.resume(found)
        return namespaces

    @property
    def is_still(self) -> bool:
        """Whether no bytes are on their way between tiers."""
        is_copying = self._loads or any(pool.copies for pool in self.gpus.values())
        return not is_copying and all(source.is_still for source in self._sources)

    def commit(self, chunk: Chunk, pages: PageRef, gpu: GpuPool | None) -> None:
        """A worker has filled the pages, in `gpu` or else on the host, with a new chunk."""
        if not chunk.tiers & self.local_tiers:
            (gpu or self.host).publish(chunk, pages)
            self.counters["saved_bytes"] += chunk.info.size_bytes
            # At once, so that it can later leave the GPU without a wait.
            self.demote(chunk)
            for backing in self.backings:
                backing.offer(chunk)

    def demote(self, chunk: Chunk) -> bool:
        """Start to copy a chunk from a GPU to the host tier. Says whether that is under way."""
        is_due = self.host_keeps and chunk not in self._loads and not self.host.state.holds(chunk)
        if is_due and (pages := self.host.take(chunk)) is not None:
            with pages:
                self.load(chunk, pages)
        return chunk in self._loads

    async def promote(
        self, gpu: GpuPool, chunks: Iterable[Chunk], deadline: Deadline, insist: bool = False
    ) -> None:
        """Copy a chain to the GPU, head first, as far as it earns the room or if `insist`, fits."""
        async with gpu.gathering, contextlib.AsyncExitStack() as holds:
            for chunk in chunks:
                if (pages := gpu.hold(chunk)) is None:
                    pages = (
                        await gpu.reserve(chunk, deadline, insist) if insist else gpu.take(chunk)
                    )
                if pages is None:
                    return
                holds.enter_context(pages)
                if not gpu.state.holds(chunk) and not await self._fill(gpu, chunk, pages):
                    return

    async def _fill(self, gpu: GpuPool, chunk: Chunk, pages: PageRef) -> bool:
        if (staged := await self.stage(chunk)) is None:
            return False
        with staged:
            if not await gpu.fill(pages, staged, self.views(staged)) or not chunk.tiers:
                return False
        gpu.publish(chunk, pages)
        return True

    def catch_up(self, chain: Iterable[Chunk]) -> None:
        """Send the shared tiers what they lack of a saved chain, as after a restart."""
        for backing in self._shared:
            for chunk in chain:
                if chunk.tiers and not chunk.tiers & backing.state.bit:
                    backing.offer(chunk)

    async def offer_pooled(self, backing: Backing) -> None:
        """Have a tier that has room again take what is only in memory, heads first."""
        lacking: list[tuple[bool, float, int, bytes]] = []
        for at, pool in enumerate(self.pools):
            earlier = sum(other.state.bit for other in self.pools[:at])
            async for key in in_slices(pool.tier.stored):
                chunk = self.placement.index.get(key)
                if chunk is not None and not chunk.tiers & (backing.state.bit | earlier):
                    # Those that are queued anyway come first.
                    rank = not backing.is_pending(chunk), -chunk.used_at, chunk.info.start, key
                    heapq.heappush(lacking, rank)
        room_bytes = backing.state.capacity_bytes - backing.state.used_bytes
        with backing.flushing():
            async for *_, key in in_slices(heapq.heappop(lacking) for _ in range(len(lacking))):
                if (chunk := self.placement.index.get(key)) is not None and chunk.tiers:
                    room_bytes -= backing.tier.footprint(chunk.info.size_bytes)
                    if room_bytes < 0:
                        return
                    backing.offer(chunk)

    def loading(self, chunk: Chunk) -> Load | None:
        return self._loads.get(chunk)

    def load(self, chunk: Chunk, pages: PageRef) -> Load:
        """Start to read the chunk into the pages, unless another read has started meanwhile."""
        if chunk not in self._loads:
            own = pages.share()
            self._loads[chunk] = Load(own, asyncio.create_task(self._load(chunk, own)))
        return self._loads[chunk]

    async def _load(self, chunk: Chunk, pages: PageRef) -> str | None:
        with pages:
            try:
                source = await self._read(chunk, pages)
            finally:
                del self._loads[chunk]
            if source is None:
                return None
            # If it was dropped meanwhile, those who wait still get it, and nobody else.
            if self.host_keeps and source.holds(chunk):
                self.host.publish(chunk, pages)
                for backing in self.backings:
                    if backing.state.bit < source.bit:
                        backing.offer(chunk)
            return source.name

    async def _read(self, chunk: Chunk, pages: PageRef) -> TierState | None:
        """Fill host pages from the fastest other tier that can."""
        for gpu in self.gpus.values():
            if (held := gpu.hold(chunk)) is not None:
                with held:
                    if await gpu.drain(held, pages, self.views(pages)):
                        return gpu.state
                gpu.remove(chunk)
        for source in self._sources:
            if source.state.holds(chunk) and await self.read(source, chunk, pages):
                return source.state
        return None

    async def read(self, source: Source, chunk: Chunk, pages: PageRef) -> bool:
        """Whether the pages now hold the chunk. They stay taken until the thread is done."""
        own = pages.share()
        reading = source.read(chunk, self.views(own))
        reading.add_done_callback(lambda _: own.release())
        return await asyncio.shield(reading)

    async def bring(self, chunks: Sequence[Chunk], deadline: Deadline) -> None:
        """Load the chunks into the host tier, as far as there is room for all of them at once."""
        reading: deque[asyncio.Task[str | None]] = deque()
        async with self.host.gathering, contextlib.AsyncExitStack() as holds:
            for pages in filter(None, map(self.host.hold, chunks)):
                holds.enter_context(pages)
            for chunk in chunks:
                if chunk.tiers and not self.host.state.holds(chunk):
                    if (reserved := await self.host.reserve(chunk, deadline)) is None:
                        break
                    reading.append(self.load(chunk, holds.enter_context(reserved)).source)
                if len(reading) == READERS:
                    await asyncio.wait([reading.popleft()])
            if reading:
                await asyncio.wait(reading)

    async def stage(self, chunk: Chunk) -> PageRef | None:
        """It never waits for host pages, since those in line may be waiting for its caller."""
        if (pages := self.host.hold(chunk)) is not None:
            return pages
        with self.host.take(chunk) or Scratch(chunk.info.size_bytes) as pages:
            return pages.share() if await self._read(chunk, pages) else None

    def views(self, pages: PageRef) -> Buffers:
        return [pages.buffer] if isinstance(pages, Scratch) else self.arena.views(pages.runs)

    def rescue(self, chunk: Chunk, state: TierState) -> bool:
        if chunk.tiers != state.bit:
            return False
        if state is not self.host.state and self.demote(chunk):
            return True
        # Only the next tier is waited for. One beyond it catches up from there.
        return bool(self.backings) and self.backings[0].rescue(chunk)

    def settled(self, chunks: Iterable[Chunk]) -> None:
        if not self.host_keeps:
            for chunk in chunks:
                # What the disk has declined, S3 can get only from here.
                waiting = (
                    self.backings if chunk.tiers < 2 * self.host.state.bit else self.backings[:1]
                )
                if not any(backing.is_pending(chunk) for backing in waiting):
                    self.host.remove(chunk)
        for pool in self.pools:
            pool.lines.wake()

    def removed(self, chunk: Chunk) -> None:
        if not chunk.tiers:
            self.uses.discard(chunk)
            self.on_lost(chunk)
            for backing in self.backings:
                backing.cancel(chunk)

    def let_go(self, chunk: Chunk) -> None:
        """Take the chunk out of this daemon's tiers. A shared tier expires its own."""
        for pool in self.pools:
            pool.remove(chunk)
        for source in self._sources:
            source.let_go(chunk)

    def forget(self, info: ChunkInfo) -> None:
        """Take a chunk out of every tier, whether or not the index has it."""
        if (chunk := self.placement.index.get(info.key)) is not None:
            self.let_go(chunk)
            info = chunk.info
        for backing in self.backings:
            backing.erase(info)

    def log_deletes(self) -> None:
        """Make what was forgotten durable, ahead of whatever the journal commits next."""
        for backing in self.backings:
            backing.deletes.log.write()

    def bind(self, namespace: Namespace) -> None:
        """Tell the cost model whose model a namespace holds. Its tenant counts as active."""
        self.activity.note(namespace.tenant)
        self.costs.bind(namespace.key, namespace.spec, tenant=namespace.tenant)

    def note_queues(self) -> None:
        """Tell the cost model what waits for each tier."""
        for source in self._sources:
            self.costs.observe_queue(source.state.name, *source.queued_bytes)

    async def finish_deletes(self) -> None:
        for backing in self.backings:
            await backing.finish_deletes()

    def close(self) -> None:
        for gpu in self.gpus.values():
            gpu.close()
        for backing in self.backings:
            backing.close()
