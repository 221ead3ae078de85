"""The index, the tiers and the policy, kept in step with each other."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from kvtier.policy.budget import WriteBudget
from kvtier.policy.eviction.base import Policy, Use
from kvtier.policy.index import Chunk, PrefixIndex, TierState
from kvtier.policy.shares import MayLeave, Shares


class PlacementIndex:
    """Every change of where a chunk is goes through here."""

    def __init__(
        self,
        tier_states: Sequence[TierState],
        policy: Policy,
        tenant_of: Callable[[Chunk], str] = lambda chunk: "",
        on_lost: Sequence[Callable[[Chunk], None]] = (),
        budgets: Mapping[TierState, WriteBudget] | None = None,
    ) -> None:
        """Each of `on_lost` is told when `remove` takes a chunk from its last tier."""
        self.index = PrefixIndex()
        self.tiers = tier_states
        self.policy = policy
        self.shares: dict[TierState, Shares] = {}
        """Empty unless tenants have plans or compete. The simulators' runs are not counted."""
        self.budgets = dict(budgets or {})
        self.tenant_of = tenant_of
        self._on_lost = on_lost
        self.changes = 0
        """How often `add` and `remove` were called."""
        self.namespace_bytes = {tier: Counter[bytes]() for tier in tier_states}
        """What lets `shares` be opened without a walk. Runs are not counted here either."""

    def use(self, chain: Sequence[Chunk], use: Use) -> None:
        self.policy.used(chain, use)
        now = use.now
        for chunk in chain:
            chunk.used_at = now
        if self.shares and chain:
            for shares in self.shares.values():
                shares.used(chain[-1])

    def add(self, chunk: Chunk, tier: TierState, footprint_bytes: int) -> None:
        self.changes += 1
        tier.add(chunk, footprint_bytes)
        self.policy.added(chunk, tier)
        self.namespace_bytes[tier][chunk.info.namespace] += footprint_bytes
        if tier in self.shares:
            self.shares[tier].added(chunk, footprint_bytes)

    def remove(self, chunk: Chunk, tier: TierState, footprint_bytes: int) -> None:
        self.changes += 1
        tier.remove(chunk, footprint_bytes)
        self.policy.removed(chunk, tier)
        sizes, namespace = self.namespace_bytes[tier], chunk.info.namespace
        if left_bytes := sizes.pop(namespace, footprint_bytes) - footprint_bytes:
            sizes[namespace] = left_bytes
        if tier in self.shares:
            self.shares[tier].removed(chunk, footprint_bytes)
        self.prune(chunk)
        if not chunk.tiers:
            for listener in self._on_lost:
                listener(chunk)

    def add_run(self, run: Sequence[Chunk], tier: TierState, footprint_bytes: int) -> None:
        tier.add_run(run, footprint_bytes)
        self.policy.added_run(run, tier)

    def remove_run(self, run: Sequence[Chunk], tier: TierState, footprint_bytes: int) -> None:
        tier.remove_run(run, footprint_bytes)
        self.policy.removed_run(run, tier)
        self.prune(run[-1])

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
            tier.add_run(run, footprint_bytes)
            self.namespace_bytes[tier][namespace] += footprint_bytes * len(run)
        self.policy.recovered(chunks, tier)

    def victim(
        self, chunk: Chunk, tier: TierState, now: float, may_leave: MayLeave
    ) -> Chunk | None:
        """What should leave the tier to make room for the chunk."""
        if tier in self.shares:
            return self.shares[tier].victim(chunk, now, may_leave)
        return self.policy.victim(tier, now, may_leave)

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
        for pruned in self.index.prune(chunk):
            self.policy.forgotten(pruned)

    def fastest(self, chunk: Chunk) -> TierState | None:
        """The fastest tier that holds the chunk."""
        tiers = chunk.tiers
        return self.tiers[(tiers & -tiers).bit_length() - 1] if tiers else None
