"""Leaf-first LRU: the least recently used tail leaves, and everything is written down."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count

from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk, TierState

_Rank = tuple[int, float, int]
_Entry = tuple[_Rank, int, Chunk]

_TIDIED_AT_ONCE = 64
# The chance that a prompt with nothing known in it returns, against one that is wholly known.
_NEW_PROMPT_CHANCE = 0.25


class Stamp(int):
    """The serial number of a use, with what is known of its prompt."""

    tokens: int
    weight: float
    """Its priority, times a guess at its chance to return."""


def _rank(chunk: Chunk) -> _Rank:
    # `state` numbers the last use. Chunks that an earlier run left have none, and go by time.
    if chunk.state is None:
        return 0, chunk.used_at, -chunk.info.start
    return chunk.state, 0.0, -chunk.info.start


class _Heaps:
    """A heap that has doubled becomes the old one, and what stands of it moves on in steps."""

    def __init__(self) -> None:
        self.new: list[_Entry] = []
        self.old: list[_Entry] = []
        self.compact_at_size = _TIDIED_AT_ONCE
        self._moved: set[Chunk] = set()

    def compact(self, tier: TierState) -> None:
        if not self.old:
            self.new, self.old, self._moved = [], self.new, set()
        # A heap without its end is still one.
        for entry in self.old[-_TIDIED_AT_ONCE:]:
            if tier.is_leaf(chunk := entry[2]) and chunk not in self._moved:
                self._moved.add(chunk)
                heapq.heappush(self.new, entry)
        del self.old[-_TIDIED_AT_ONCE:]
        self.compact_at_size = 2 * len(self._moved) + _TIDIED_AT_ONCE
        if not self.old:
            self._moved.clear()


class LruPolicy:
    """Keeps a heap of leaves per tier. An entry is checked when it surfaces, not when it ages."""

    def __init__(self, tiers: Sequence[TierState], costs: Costs | None = None) -> None:
        self._costs = costs
        self._heaps = {tier: _Heaps() for tier in tiers}
        self._serial = count(1)

    def used(self, chain: Sequence[Chunk], use: Use) -> None:
        if not chain:
            return
        known = len(chain)
        while known and chain[known - 1].state is None and not chain[known - 1].tiers:
            known -= 1
        stamp = self._stamp(chain, use)
        chance = _NEW_PROMPT_CHANCE + (1 - _NEW_PROMPT_CHANCE) * known / len(chain)
        stamp.tokens, stamp.weight = use.tokens, use.priority * chance
        for chunk in chain:
            chunk.state = stamp

    def _stamp(self, chain: Sequence[Chunk], use: Use) -> Stamp:
        return Stamp(next(self._serial))

    def added(self, run: Sequence[Chunk], tier: TierState) -> None:
        self._offer(run[-1], tier)

    def recovered(self, chunks: Sequence[Chunk], tier: TierState) -> None:
        for chunk in filter(tier.is_leaf, chunks):
            self._offer(chunk, tier)

    def leaves(self, tier: TierState) -> Sequence[Chunk]:
        heaps = self._heaps[tier]
        return list(filter(tier.is_leaf, dict.fromkeys(it[2] for it in heaps.new + heaps.old)))

    def removed(self, run: Sequence[Chunk], tier: TierState) -> None:
        if (parent := run[0].parent) is not None:
            self._offer(parent, tier)

    def erasing(self, run: Sequence[Chunk]) -> None:
        """Nothing is remembered of any chunk that has left."""

    def forgotten(self, chunks: Sequence[Chunk]) -> None:
        """Heap entries of a forgotten chunk are dropped as they surface."""

    def victim(
        self, tier: TierState, now: float, may_leave: Callable[[Chunk], bool]
    ) -> Chunk | None:
        heaps = self._heaps[tier]
        new, old = heaps.new, heaps.old
        passed_over = []
        found = None
        while found is None and (heap := old if old and not (new and new[0] < old[0]) else new):
            rank, serial, chunk = heap[0]
            if not tier.is_leaf(chunk):
                heapq.heappop(heap)
            elif rank != _rank(chunk):
                heapq.heapreplace(heap, (_rank(chunk), serial, chunk))
            elif may_leave(chunk):
                found = chunk
            else:
                passed_over.append(heapq.heappop(heap))
        for entry in passed_over:
            heapq.heappush(new, entry)
        return found

    def displaces(self, chunk: Chunk, victim: Chunk, tier: TierState, now: float) -> bool:
        return _rank(chunk) > _rank(victim)

    def wants(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        return True

    def gain(self, chunk: Chunk, tier: TierState, now: float) -> float:
        """What has come back is taken to come back again, and long prompts cost most to redo."""
        stamp: Stamp | None = chunk.state
        if stamp is None or self._costs is None:
            return 0.0
        curve = self._costs.recompute_seconds_per_byte
        return stamp.weight * curve(chunk.info.namespace, stamp.tokens, now)

    def _offer(self, chunk: Chunk, tier: TierState) -> None:
        if tier.is_leaf(chunk):
            heaps = self._heaps[tier]
            heapq.heappush(heaps.new, (_rank(chunk), next(self._serial), chunk))
            if heaps.old or len(heaps.new) > heaps.compact_at_size:
                heaps.compact(tier)
