"""Makes room for a write, by evicting what the policy thinks less of. No I/O."""

import math
import time
from collections.abc import Callable

from kvtier.cache.backends.write_queue import Backlog
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.tiers.base import Tier


class Room:
    """The parent of a chunk that is being written is never a victim."""

    def __init__(
        self,
        tier: Tier,
        state: TierState,
        placement: PlacementIndex,
        backlog: Backlog,
        evict: Callable[[Chunk], bool],
    ) -> None:
        self._tier = tier
        self._state = state
        self._placement = placement
        self._backlog = backlog
        self._evict = evict

    def in_tier(self, chunk: Chunk, size_bytes: int) -> bool:
        state, now = self._state, time.time()
        if state.used_bytes + size_bytes <= state.capacity_bytes:
            return True
        if size_bytes > state.capacity_bytes:
            return False
        parents = {other.parent for other in self._backlog.writing}
        while state.used_bytes + size_bytes > state.capacity_bytes:
            victim = self._placement.victim(chunk, state, now, lambda leaf: leaf not in parents)
            if not self._displace(chunk, victim, now):
                return False
        return True

    def in_quota(self, chunk: Chunk) -> bool:
        """Make room within the quota of the chunk's tenant, at the cost of its own KV."""
        shares, now = self._placement.shares.get(self._state), time.time()
        if shares is None or (own := shares.account(chunk)).quota_bytes == math.inf:
            return True
        batch = [other for other in self._backlog.writing if shares.account(other) is own]
        size_bytes = sum(self._tier.footprint(other.info.size_bytes) for other in batch)
        if size_bytes > own.quota_bytes:
            return False
        parents = {other.parent for other in batch}
        while own.used_bytes + size_bytes > own.quota_bytes:
            if not self._displace(chunk, own.victim(now, lambda leaf: leaf not in parents), now):
                return False
        return True

    def _displace(self, chunk: Chunk, victim: Chunk | None, now: float) -> bool:
        if victim is None:
            return False
        is_ordered = chunk in self._backlog.ordered
        is_better = is_ordered or self._placement.displaces(chunk, victim, self._state, now)
        return is_better and self._evict(victim)
