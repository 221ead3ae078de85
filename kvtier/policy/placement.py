"""The index, the tiers and the policy, kept in step with each other."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from kvtier.core.presence import Presence
from kvtier.core.snapshots import is_snapshot_key
from kvtier.policy.budget import WriteBudget
from kvtier.policy.eviction.base import Policy, Use
from kvtier.policy.index import RUN_CHUNKS, Chunk, PrefixIndex, TierState, without_inner_blocks
from kvtier.policy.shares import MayLeave, Shares


class PlacementWatcher(Protocol):
    def moved(self, run: Sequence[Chunk]) -> None:
        """These chunks of one namespace have entered or left a tier."""

    def pruned(self, chunks: Sequence[Chunk]) -> None:
        """These have left the index, each before its parent."""


class PlacementIndex:
    """Every change of where a chunk is goes through here."""

    def __init__(
        self,
        tier_states: Sequence[TierState],
        policy: Policy,
        tenant_of: Callable[[Chunk], str] = lambda chunk: "",
        on_lost: Sequence[Callable[[Sequence[Chunk]], None]] = (),
        budgets: Mapping[TierState, WriteBudget] | None = None,
        presence: Presence | None = None,
    ) -> None:
        """Each of `on_lost` is told of a run that has left its last tier."""
        self.index = PrefixIndex(presence)
        self.tiers = tier_states
        self.policy = policy
        self.shares: dict[TierState, Shares] = {}
        """Empty unless tenants have plans or compete."""
        self.budgets = dict(budgets or {})
        self.tenant_of = tenant_of
        self._on_lost = on_lost
        self._presence = presence
        """Has each chunk's key once for each tier that holds it."""
        self.watcher: PlacementWatcher | None = None
        self.changes = 0
        """How often chunks have come or gone."""
        self.namespace_bytes = {tier: Counter[bytes]() for tier in tier_states}
        """What lets `shares` be opened without a walk."""
        self.on_loss: Callable[[Sequence[Chunk], TierState, str], None] | None = None
        """Is told of a run that has left its last tier, of that tier, and of the cause."""
        self._cause = "evicted"

    @contextlib.contextmanager
    def losing_to(self, cause: str) -> Iterator[None]:
        """What is removed inside is not evicted. Nothing inside may wait."""
        before, self._cause = self._cause, cause
        try:
            yield
        finally:
            self._cause = before

    def use(self, chain: Sequence[Chunk], use: Use) -> None:
        self.policy.used(seen := without_inner_blocks(chain, use.chunk_tokens), use)
        for block in chain[len(seen) - 1 : -1]:
            block.state = chain[-1].state
        now = use.now
        for chunk in chain:
            chunk.used_at = now
        if self.shares and chain:
            for shares in self.shares.values():
                shares.used(chain[-1])

    def add(self, chunk: Chunk, tier: TierState, footprint_bytes: int) -> None:
        self.add_run((chunk,), tier, footprint_bytes)

    def remove(self, chunk: Chunk, tier: TierState, footprint_bytes: int) -> None:
        self.remove_run((chunk,), tier, footprint_bytes)

    def add_run(self, run: Sequence[Chunk], tier: TierState, footprint_bytes: int) -> None:
        """Each chunk is the parent of the next, and takes `footprint_bytes`."""
        self.changes += 1
        self._place(run, tier, footprint_bytes)
        self.policy.added(run, tier)
        size_bytes = footprint_bytes * len(run)
        self.namespace_bytes[tier][run[0].info.namespace] += size_bytes
        if tier in self.shares:
            self.shares[tier].added(run, size_bytes)

    def remove_run(self, run: Sequence[Chunk], tier: TierState, footprint_bytes: int) -> None:
        """One chunk, or a run that ends in a leaf and has no other branch on the tier."""
        self.changes += 1
        tier.remove_run(run, footprint_bytes)
        if self._presence is not None:
            self._presence.remove([chunk.info.key for chunk in run])
        if self.watcher is not None:
            self.watcher.moved(run)
        self.policy.removed(run, tier)
        size_bytes, last = footprint_bytes * len(run), run[-1]
        sizes, namespace = self.namespace_bytes[tier], last.info.namespace
        if left_bytes := sizes.pop(namespace, size_bytes) - size_bytes:
            sizes[namespace] = left_bytes
        if tier in self.shares:
            self.shares[tier].removed(run, size_bytes)
        if not last.tiers:
            self.index.marks.lost(run)
            self.index.snapshot_ends.lost(last)
            self.prune(last)
            for listener in self._on_lost:
                listener(run)
            if self.on_loss is not None:
                self.on_loss(run, tier, self._cause)

    def recover(
        self, chunks: Sequence[Chunk], tier: TierState, footprint: Callable[[int], int]
    ) -> None:
        """Place what an earlier run left, parents first. Comes before there are `shares`."""
        for chunk in reversed(chunks):
            if (parent := chunk.parent) is not None and parent.used_at < chunk.used_at:
                parent.used_at = chunk.used_at
        kind = attrgetter("info.namespace", "info.size_bytes")
        for (namespace, size_bytes), alike in groupby(chunks, kind):
            run, footprint_bytes = list(alike), footprint(size_bytes)
            self._place(run, tier, footprint_bytes)
            self.namespace_bytes[tier][namespace] += footprint_bytes * len(run)
        self.policy.recovered(chunks, tier)

    def _place(self, run: Sequence[Chunk], tier: TierState, footprint_bytes: int) -> None:
        tier.add_run(run, footprint_bytes)
        if is_snapshot_key(run[0].info.key):
            self.index.snapshot_ends.added(run)
        if self._presence is not None:
            self._presence.add([chunk.info.key for chunk in run])
        if self.watcher is not None:
            self.watcher.moved(run)

    def victim(
        self, chunk: Chunk, tier: TierState, now: float, may_leave: MayLeave
    ) -> Chunk | None:
        """What should leave the tier to make room for the chunk."""
        if tier in self.shares:
            return self.shares[tier].victim(chunk, now, may_leave)
        return self.policy.victim(tier, now, may_leave)

    def victims(
        self, chunk: Chunk, victim: Chunk, tier: TierState, limit: int, spared: Chunk | None = None
    ) -> list[Chunk]:
        """The victim, after the ancestors that would lose to the chunk next. At most `limit`."""
        if victim.state is chunk.state:
            limit = 1  # Within one use, the positions decide.
        elif tier in self.shares:
            spare_bytes = self.shares[tier].spare_bytes(chunk, victim)
            limit = int(min(limit, spare_bytes / victim.info.size_bytes))
        return tier.run_to(victim, min(limit, RUN_CHUNKS), spared)

    def displaces(self, chunk: Chunk, victim: Chunk, tier: TierState, now: float) -> bool:
        is_owed = tier in self.shares and self.shares[tier].is_owed(chunk, victim)
        return is_owed or self.policy.displaces(chunk, victim, tier, now)

    def wants(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        """Within its share of a full tier, a tenant's KV need not outbid the others'."""
        is_owed = tier in self.shares and self.shares[tier].skips_threshold(chunk)
        return is_owed or self.policy.wants(chunk, tier, now)

    def earns_write(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        """Whether the chunk is worth the tier's write budget, as far as any is left."""
        budget = self.budgets.get(tier)
        if budget is None or not budget.is_short(now):
            return True
        gain = self.policy.gain(chunk, tier, now)
        return budget.offer(self.tenant_of(chunk), gain, chunk.used_at, chunk.info.size_bytes, now)

    def pin(self, chunk: Chunk) -> None:
        """Keep the chunk and its ancestors in the index, in a tier or not, until `unpin`."""
        chunk.children += 1

    def unpin(self, chunk: Chunk) -> None:
        chunk.children -= 1
        self.prune(chunk)

    def prune(self, chunk: Chunk) -> None:
        if pruned := self.index.prune(chunk):
            self.policy.forgotten(pruned)
            if self.watcher is not None:
                self.watcher.pruned(pruned)

    def fastest(self, chunk: Chunk) -> TierState | None:
        """The fastest tier that holds the chunk."""
        tiers = chunk.tiers
        return self.tiers[(tiers & -tiers).bit_length() - 1] if tiers else None
