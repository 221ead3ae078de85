"""A tier in memory under the policy: pages are had by evicting, or else by waiting in turn."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field

from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.core.units import format_size
from kvtier.eventloop.wait_queue import TenantWaitQueues
from kvtier.memory.arena import Arena
from kvtier.memory.pages import PageRef
from kvtier.policy.index import Chunk, TierState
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
        return self.tier.stored[chunk.info.key].share() if self.state.holds(chunk) else None

    def is_idle(self, chunk: Chunk) -> bool:
        return not self.tier.stored[chunk.info.key].is_shared

    def take(self, chunk: Chunk) -> PageRef | None:
        """Pages for the chunk, if they can be had at once and its tenant is not waiting."""
        if self.waiters and self.placement.tenant_of(chunk) in self.waiters:
            return None
        try:
            return self._make_room(chunk)
        except _NotWorthIt:
            return None

    async def reserve(
        self, chunk: Chunk, deadline: Deadline, insist: bool = False
    ) -> PageRef | None:
        """Pages for the chunk, or None to do without. The caller holds no others meanwhile."""
        tenant, timer = self.placement.tenant_of(chunk), None
        size_bytes = self.tier.footprint(chunk.info.size_bytes)
        if self.placement.shares:
            timer = asyncio.get_running_loop().call_later(_RESPECT_SECONDS, self.waiters.wake)

        def attempt() -> PageRef | None:
            is_overdue = timer is not None and time.monotonic() > timer.when() - 0.001
            return self._make_room(chunk, insist, is_overdue and not self._has_leased(tenant))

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

    def publish(self, chunk: Chunk, pages: PageRef) -> None:
        """The pages now hold the chunk. If it is here already, the first writer has won."""
        if not self.state.holds(chunk):
            self._last_ancestor = None, None
            self.tier.stored[chunk.info.key] = pages.share()
            self.placement.add(chunk, self.state, self.tier.footprint(chunk.info.size_bytes))

    def remove(self, chunk: Chunk) -> None:
        """Whoever has pinned it can go on reading its pages."""
        if self.state.holds(chunk):
            self.tier.delete([chunk.info.key])
            self.placement.remove(chunk, self.state, self.tier.footprint(chunk.info.size_bytes))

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

    def _make_room(
        self, chunk: Chunk, insist: bool = False, is_overdue: bool = False
    ) -> PageRef | None:
        size_bytes, state = chunk.info.size_bytes, self.state
        if size_bytes > self.tier.capacity_bytes:
            if self.tier.capacity_bytes > 0 and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "a chunk of %s does not fit the %s tier of %s, so such KV is not stored there; "
                    "raise %s_memory, or lower the spec's chunk_tokens",
                    format_size(size_bytes),
                    state.name,
                    format_size(self.tier.capacity_bytes),
                    state.name,
                )
            raise _NotWorthIt
        now = time.time()
        while (pages := self.tier.allocator.allocate(size_bytes)) is None:
            victim = self._victim(chunk, now, is_overdue)
            if victim is None:
                return None
            if (
                self.is_selective
                and not insist
                and not self.placement.displaces(chunk, victim, state, now)
            ):
                raise _NotWorthIt
            if victim.tiers == state.bit and self._spill(victim):
                return None
            # A new tail is of no use without its head. A stored chunk only passes through.
            if victim.tiers == state.bit and not chunk.tiers and victim is self._ancestor(chunk):
                raise _NotWorthIt
            self.counters[f"evicted_chunks.{state.name}"] += 1
            self.remove(victim)
        return pages

    def _victim(self, chunk: Chunk, now: float, is_overdue: bool) -> Chunk | None:
        """The chunk's own prefix goes last, so that what was just saved can be restored."""
        placement, ancestor = self.placement, self._ancestor(chunk)

        def may_leave(leaf: Chunk) -> bool:
            return leaf is not ancestor and self.is_idle(leaf)

        victim = placement.victim(chunk, self.state, now, may_leave)
        if victim is None and ancestor and self.state.is_leaf(ancestor) and self.is_idle(ancestor):
            return ancestor
        if victim is None and is_overdue:
            return placement.policy.victim(self.state, now, may_leave)
        return victim

    def _ancestor(self, chunk: Chunk) -> Chunk | None:
        """The nearest one that is here."""
        above, bit = chunk.parent, self.state.bit
        asked, answer = self._last_ancestor
        if asked is chunk:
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
