"""A tier in memory under the policy: pages are had by evicting, or else by waiting in turn."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import takewhile

from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.core.snapshots import is_snapshot_key
from kvtier.core.units import format_size
from kvtier.eventloop.wait_queue import TenantWaitQueues
from kvtier.memory.arena import Arena
from kvtier.memory.pages import Nodes, PageRef
from kvtier.policy.index import Chunk, TierState, keys_of
from kvtier.policy.placement import PlacementIndex
from kvtier.tiers.host import HostTier
from kvtier.tiers.pooled import PooledTier
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

# Every restore passes through host pages. A tenant that has none of its own to give up waits this
# long for some to come free, and then takes one chunk's worth from another's share.
_RESPECT_SECONDS = 0.5


class _NotWorthIt(Exception):
    """Room could be made only by losing something better."""


@dataclass(eq=False)
class Pool:
    tier: PooledTier
    state: TierState
    waiters: TenantWaitQueues
    """The tier wakes them."""
    placement: PlacementIndex
    counters: Counter[str]
    queues: Sequence[WriteQueue]
    lease_shares: LeaseShares | None
    _: KW_ONLY
    is_selective: bool = True
    """Whether a chunk gets in only over one that is worth less."""
    batch_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the one move that may wait for pages while it holds others."""
    _has_warned: bool = False
    _last_ancestor: tuple[Chunk | None, Chunk | None] = None, None
    """A chunk, and an ancestor of it below which none is here."""
    _wanted_bytes: Counter[str] = field(default_factory=Counter)
    """By the tenants that are waiting."""

    def pin(self, chunk: Chunk) -> PageRef | None:
        """The chunk's pages, if it is here. It is not evicted until they are released."""
        return self.tier.stored.pin([chunk.info.key])

    def pin_run(self, run: Sequence[Chunk]) -> PageRef | None:
        """The same for the leading chunks that are here."""
        return self.tier.stored.pin(keys_of(run))

    def is_idle(self, chunk: Chunk) -> bool:
        return self.tier.stored.count_idle([chunk.info.key]) == 1

    def take(self, chunk: Chunk, nodes: Nodes = ()) -> PageRef | None:
        """Pages for the chunk, if they can be had at once and its tenant is not waiting."""
        return self.take_run((chunk,), nodes)

    def take_run(
        self, run: Sequence[Chunk], nodes: Nodes = (), prefix: Chunk | None = None
    ) -> PageRef | None:
        """The same for as many leading chunks as can have them.

        For a snapshot, `prefix` is the last chunk of its attention KV, which counts as its parent.
        """
        if self.waiters and self.placement.tenant_of(run[0]) in self.waiters:
            return None
        try:
            return self._allocate(run, nodes, prefix)
        except _NotWorthIt:
            return None

    async def reserve(
        self,
        chunk: Chunk,
        deadline: Deadline,
        insist: bool = False,
        nodes: Nodes = (),
        prefix: Chunk | None = None,
    ) -> PageRef | None:
        """Pages for the chunk, or None to do without. The caller holds no others meanwhile."""
        tenant, timer = self.placement.tenant_of(chunk), None
        size_bytes = self.tier.footprint(chunk.info.size_bytes)
        if self.placement.shares:
            timer = asyncio.get_running_loop().call_later(_RESPECT_SECONDS, self.waiters.wake)

        def attempt() -> PageRef | None:
            is_overdue = timer is not None and time.monotonic() > timer.when() - 0.001
            is_overdue = is_overdue and not self._has_leased(tenant)
            return self._allocate((chunk,), nodes, prefix, insist, is_overdue)

        self._wanted_bytes[tenant] += size_bytes
        try:
            return await self.waiters.wait(tenant, attempt, deadline)
        except _NotWorthIt:
            return None
        finally:
            self._wanted_bytes[tenant] -= size_bytes
            if timer is not None:
                timer.cancel()

    def _has_leased(self, tenant: str) -> bool:
        """Whether its own leases hold pages, which it can wait for instead of taking another's."""
        shares = self.lease_shares
        return shares is not None and shares.held_bytes.get(tenant, 0) > self._wanted_bytes[tenant]

    def publish(self, run: Sequence[Chunk], pages: PageRef) -> None:
        """The pages now hold these chunks, none of which was here."""
        self._last_ancestor = None, None
        self.tier.stored.put(keys_of(run), pages)
        self.placement.add_run(run, self.state, self.tier.footprint(run[0].info.size_bytes))

    def remove(self, chunk: Chunk) -> None:
        """Whoever has pinned it can go on reading its pages."""
        self.remove_run((chunk,))

    def remove_run(self, run: Sequence[Chunk]) -> None:
        if self.state.holds(run[0]):
            self.tier.stored.delete(keys_of(run))
            self.placement.remove_run(run, self.state, self.tier.footprint(run[0].info.size_bytes))

    def evict(self, chunk: Chunk) -> bool:
        """Remove the chunk, unless a slower tier is about to take it. Says whether it did."""
        if chunk.tiers == self.state.bit and self._spill(chunk):
            return False
        self.counters[f"evicted_chunks.{self.state.name}"] += 1
        self.remove(chunk)
        return True

    def _spill(self, chunk: Chunk) -> bool:
        """Have a slower tier take the chunk's last copy. Says whether to wait for that."""
        # Only the next tier is waited for. One beyond it catches up from there.
        return bool(self.queues) and self.queues[0].expedite(chunk)

    @property
    def _can_spill(self) -> bool:
        return bool(self.queues)

    def _allocate(
        self,
        run: Sequence[Chunk],
        nodes: Nodes,
        prefix: Chunk | None,
        insist: bool = False,
        is_overdue: bool = False,
    ) -> PageRef | None:
        size_bytes, allocator = run[0].info.size_bytes, self.tier.allocator
        footprint_bytes = self.tier.footprint(size_bytes)
        if self.tier.bytes_to_evict(footprint_bytes * len(run), nodes) > 0:
            try:
                self._make_room(run, nodes, prefix, insist, is_overdue)
            except _NotWorthIt:
                if footprint_bytes > allocator.free_bytes:
                    raise
        return self.tier.allocate(size_bytes, nodes, len(run))

    def _make_room(
        self,
        run: Sequence[Chunk],
        nodes: Nodes,
        prefix: Chunk | None,
        insist: bool,
        is_overdue: bool,
    ) -> None:
        """Evict for the run, as far as that can be done without a wait."""
        chunk, state = run[0], self.state
        size_bytes = chunk.info.size_bytes
        if size_bytes > self.tier.capacity_bytes:
            if self.tier.capacity_bytes > 0 and not self._has_warned:
                self._has_warned = True
                is_snapshot = is_snapshot_key(chunk.info.key)
                log.warning(
                    "a %s of %s does not fit the %s tier of %s, so such KV is not stored there; "
                    "raise %s_memory%s",
                    "snapshot" if is_snapshot else "chunk",
                    format_size(size_bytes),
                    state.name,
                    format_size(self.tier.capacity_bytes),
                    state.name,
                    "" if is_snapshot else ", or lower the spec's chunk_tokens",
                )
            raise _NotWorthIt
        is_selective, now = self.is_selective and not insist, time.time()
        if is_selective and run[-1].state is not chunk.state:
            # The first chunk bids only for those that the policy can't tell from it.
            run = list(takewhile(lambda other: other.state is chunk.state, run))
        wanted_bytes = self.tier.footprint(size_bytes) * len(run)
        while (lacking_bytes := self.tier.bytes_to_evict(wanted_bytes, nodes)) > 0:
            ancestor = self._ancestor(chunk, prefix)
            if (victim := self._victim(chunk, ancestor, now, is_overdue)) is None:
                return
            if is_selective and not self.placement.displaces(run[-1], victim, state, now):
                if len(run) == 1:
                    raise _NotWorthIt
                run, wanted_bytes = run[:1], self.tier.footprint(size_bytes)
                continue
            is_last_copy = victim.tiers == state.bit
            if is_last_copy and self._spill(victim):
                return
            # A new tail is of no use without its head. A stored chunk only passes through.
            if is_last_copy and not chunk.tiers and victim is ancestor:
                raise _NotWorthIt
            if is_last_copy and self._can_spill:
                lacking_bytes = 1  # A slower tier may yet take its ancestors.
            leaving = self._run_to(victim, chunk, ancestor, lacking_bytes)
            self.counters[f"evicted_chunks.{state.name}"] += len(leaving)
            self.remove_run(leaving)

    def _run_to(
        self, victim: Chunk, chunk: Chunk, ancestor: Chunk | None, lacking_bytes: int
    ) -> Sequence[Chunk]:
        """The victim, and the ancestors that would be the next to make room for the chunk."""
        if (count := -(-lacking_bytes // self.tier.footprint(victim.info.size_bytes))) == 1:
            return (victim,)
        run = self.placement.victims(chunk, victim, self.state, count, ancestor)
        return run[len(run) - self.tier.stored.count_idle(keys_of(run)) :]

    def _victim(
        self, chunk: Chunk, ancestor: Chunk | None, now: float, is_overdue: bool
    ) -> Chunk | None:
        """The chunk's own prefix goes last, so that what was just saved can be restored."""
        placement = self.placement

        def may_leave(leaf: Chunk) -> bool:
            return leaf is not ancestor and self.is_idle(leaf)

        victim = placement.victim(chunk, self.state, now, may_leave)
        if victim is None and ancestor and self.state.is_leaf(ancestor) and self.is_idle(ancestor):
            return ancestor
        if victim is None and is_overdue:
            return placement.policy.victim(self.state, now, may_leave)
        return victim

    def _ancestor(self, chunk: Chunk, prefix: Chunk | None) -> Chunk | None:
        """The nearest one that is here."""
        above, bit = prefix or chunk.parent, self.state.bit
        asked, answer = self._last_ancestor
        if asked is chunk and prefix is None:
            above = answer
        while above is not None and not above.tiers & bit:
            # A restore asks for one chunk after another, while a thousand before them are loading.
            above = answer if above is asked else above.parent
        self._last_ancestor = chunk, above
        return above


@dataclass(eq=False)
class HostPool(Pool):
    tier: HostTier
    keeps_chunks: bool
    """If not, its pages only carry chunks to and from the other tiers."""

    @property
    def arena(self) -> Arena:
        return self.tier.arena

    def release_written(self, chunks: Iterable[Chunk]) -> None:
        """Unless it `keeps_chunks`, remove those that wait for no write."""
        for chunk in () if self.keeps_chunks else chunks:
            # What the disk has declined, S3 can get only from here.
            queues = self.queues if chunk.tiers < 2 * self.state.bit else self.queues[:1]
            if not any(queue.is_pending(chunk) for queue in queues):
                self.remove(chunk)
