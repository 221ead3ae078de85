"""The index, the shelves and the policy, kept in step with each other."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

from kvtier.policy.base import Policy, Use
from kvtier.policy.budget import WriteBudget
from kvtier.policy.index import Chunk, PrefixIndex, Shelf
from kvtier.policy.shares import MayLeave, Shares


class Ledger:
    """Every change of where a chunk is goes through here."""

    def __init__(self, shelves: Sequence[Shelf], policy: Policy) -> None:
        self.index = PrefixIndex()
        self.shelves = shelves
        self.policy = policy
        self.shares: dict[Shelf, Shares] = {}
        """Empty unless tenants have plans or compete. The simulators' runs are not counted."""
        self.budgets: dict[Shelf, WriteBudget] = {}
        self.tenant_of: Callable[[Chunk], str] = lambda chunk: ""
        self.changes = 0
        """How often `add` and `remove` were called."""
        self.namespace_bytes = {shelf: Counter[bytes]() for shelf in shelves}
        """What lets `shares` be opened without a walk. Runs are not counted here either."""

    def use(self, chain: Sequence[Chunk], use: Use) -> None:
        self.policy.used(chain, use)
        now = use.now
        for chunk in chain:
            chunk.used_at = now
        if self.shares and chain:
            for shares in self.shares.values():
                shares.used(chain[-1])

    def add(self, chunk: Chunk, shelf: Shelf, footprint_bytes: int) -> None:
        self.changes += 1
        shelf.add(chunk, footprint_bytes)
        self.policy.added(chunk, shelf)
        self.namespace_bytes[shelf][chunk.info.namespace] += footprint_bytes
        if shelf in self.shares:
            self.shares[shelf].added(chunk, footprint_bytes)

    def remove(self, chunk: Chunk, shelf: Shelf, footprint_bytes: int) -> None:
        self.changes += 1
        shelf.remove(chunk, footprint_bytes)
        self.policy.removed(chunk, shelf)
        sizes, namespace = self.namespace_bytes[shelf], chunk.info.namespace
        if left_bytes := sizes.pop(namespace, footprint_bytes) - footprint_bytes:
            sizes[namespace] = left_bytes
        if shelf in self.shares:
            self.shares[shelf].removed(chunk, footprint_bytes)
        self.prune(chunk)

    def add_run(self, run: Sequence[Chunk], shelf: Shelf, footprint_bytes: int) -> None:
        shelf.add_run(run, footprint_bytes)
        self.policy.added_run(run, shelf)

    def remove_run(self, run: Sequence[Chunk], shelf: Shelf, footprint_bytes: int) -> None:
        shelf.remove_run(run, footprint_bytes)
        self.policy.removed_run(run, shelf)
        self.prune(run[-1])

    def recover(
        self, chunks: Sequence[Chunk], shelf: Shelf, footprint: Callable[[int], int]
    ) -> None:
        """Shelve what an earlier run left, parents first. Comes before there are `shares`."""
        for chunk in reversed(chunks):
            if (parent := chunk.parent) is not None and parent.used_at < chunk.used_at:
                parent.used_at = chunk.used_at
        kind = attrgetter("info.namespace", "info.size_bytes")
        for (namespace, size_bytes), alike in groupby(chunks, kind):
            run, footprint_bytes = list(alike), footprint(size_bytes)
            shelf.add_run(run, footprint_bytes)
            self.namespace_bytes[shelf][namespace] += footprint_bytes * len(run)
        self.policy.recovered(chunks, shelf)

    def victim(self, chunk: Chunk, shelf: Shelf, now: float, may_leave: MayLeave) -> Chunk | None:
        """What should leave the shelf to make room for the chunk."""
        if shelf in self.shares:
            return self.shares[shelf].victim(chunk, now, may_leave)
        return self.policy.victim(shelf, now, may_leave)

    def displaces(self, chunk: Chunk, victim: Chunk, shelf: Shelf, now: float) -> bool:
        is_owed = shelf in self.shares and self.shares[shelf].is_owed(chunk, victim)
        return is_owed or self.policy.displaces(chunk, victim, shelf, now)

    def wants(self, chunk: Chunk, shelf: Shelf, now: float) -> bool:
        """Within its share of a full shelf, a tenant's KV need not outbid the others'."""
        is_owed = shelf in self.shares and self.shares[shelf].skips_bar(chunk)
        return is_owed or self.policy.wants(chunk, shelf, now)

    def earns_write(self, chunk: Chunk, shelf: Shelf, now: float) -> bool:
        """Whether the chunk is worth the shelf's write budget, as far as any is left."""
        budget = self.budgets.get(shelf)
        if budget is None or not budget.is_short(now):
            return True
        gain = self.policy.gain(chunk, shelf, now)
        return budget.offer(self.tenant_of(chunk), gain, chunk.used_at, chunk.info.size_bytes, now)

    def hold(self, chunk: Chunk) -> None:
        """Keep the chunk and its ancestors in the index, in a tier or not, until `let_go`."""
        chunk.children += 1

    def let_go(self, chunk: Chunk) -> None:
        chunk.children -= 1
        self.prune(chunk)

    def prune(self, chunk: Chunk) -> None:
        for pruned in self.index.prune(chunk):
            self.policy.forgotten(pruned)

    def fastest(self, chunk: Chunk) -> Shelf | None:
        """The fastest shelf that holds the chunk."""
        tiers = chunk.tiers
        return self.shelves[(tiers & -tiers).bit_length() - 1] if tiers else None
