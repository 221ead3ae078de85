"""Finds a tier's least worthy leaf, at a cost that does not grow with the tier.

Worth rises and falls with age, and changes with each fit, so no order can be kept. Instead a
sample of the leaves is scored at once, and the worst of it are the next to go.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, islice

from kvtier.policy.eviction.learned.cohort import Cohort
from kvtier.policy.index import Chunk, TierState

Score = Callable[[Sequence[Chunk], TierState, float], list[float]]
_Entry = tuple[float, tuple[int, int], Chunk, Cohort]

_SAMPLE = 256
_SHORTLIST = 32
_LEAVES_PER_USE = 16
_MAX_FRESH = 64


class Leaves:
    def __init__(self, tier: TierState, score: Score, score_again: Score) -> None:
        """`score_again` may go by what was worked out since `score` was last called."""
        self._tier = tier
        self._score = score
        self._score_again = score_again
        self._leaves: list[Chunk] = []
        self._places: dict[Chunk, int] = {}
        self._sweeps = count()
        self._serial = count()
        self._shortlist: list[_Entry] = []
        """A heap. An entry stands while its chunk is a leaf and has the same state."""
        self._cutoff = -math.inf
        self._fresh: deque[Chunk] = deque(maxlen=_MAX_FRESH)
        """Leaves that have appeared or changed since the last scoring."""
        self._uses_left = 0
        self._scored_at = self._good_until = -math.inf
        self.threshold = 0.0
        self.threshold_cohort: Cohort | None = None
        """The worth and the cohort of the latest victim."""

    @property
    def chunks(self) -> Sequence[Chunk]:
        return self._leaves

    def extend(self, leaves: Sequence[Chunk]) -> None:
        """These are new leaves, and none continues an old one."""
        self._places.update(zip(leaves, count(len(self._leaves))))
        self._leaves += leaves

    def added(self, first: Chunk, chunk: Chunk) -> None:
        """The run from `first` down to `chunk` has come."""
        parent, is_leaf = first.parent, self._tier.is_leaf(chunk)
        if parent is not None and parent in self._places:
            self._replace(parent, chunk if is_leaf else None)
            if self._fresh and self._fresh[-1] is parent:
                self._fresh.pop()
        elif is_leaf:
            self._places[chunk] = len(self._leaves)
            self._leaves.append(chunk)
        self._fresh.append(chunk)

    def removed(self, first: Chunk, chunk: Chunk) -> None:
        """The run from `first` down to `chunk` has gone."""
        parent = first.parent
        if parent is None or not self._tier.is_leaf(parent):
            if chunk in self._places:
                self._replace(chunk, None)
            return
        if chunk in self._places:
            self._replace(chunk, parent)
        else:
            self._places[parent] = len(self._leaves)
            self._leaves.append(parent)
        shortlist = self._shortlist
        if (
            shortlist
            and shortlist[0][2] is chunk
            and shortlist[0][3] is parent.state
            and chunk.info.start < shortlist[0][3].end
            and parent.tiers & ~self._tier.bit == chunk.tiers
        ):
            shortlist[0] = (*shortlist[0][:2], parent, parent.state)
        else:
            self._fresh.append(parent)

    def used(self, last: Chunk) -> None:
        self._uses_left -= 1
        if last in self._places:
            self._fresh.append(last)

    def worst(self, now: float, may_leave: Callable[[Chunk], bool]) -> Chunk | None:
        is_current = now == self._scored_at or (
            self._uses_left > 0 and self._scored_at < now < self._good_until
        )
        if is_current:
            fresh = self._fresh
            # `may_leave` is only for leaves, and a fresh one may have left the tier since.
            if fresh and (len(fresh) > 1 or fresh[0] not in self._places or may_leave(fresh[0])):
                self._score_fresh(now, may_leave)
            if found := self._first(may_leave):
                return found
        self._rescore(now, may_leave)
        return self._first(may_leave)

    def known_worth(self, chunk: Chunk) -> float | None:
        """The worth of the chunk, if it is the one that `worst` has just named."""
        shortlist = self._shortlist
        is_first = shortlist and shortlist[0][2] is chunk and shortlist[0][3] is chunk.state
        return shortlist[0][0] if is_first else None

    def _first(self, may_leave: Callable[[Chunk], bool]) -> Chunk | None:
        shortlist = self._shortlist
        while shortlist:
            worth, _, chunk, state = shortlist[0]
            if chunk in self._places and chunk.state is state:
                if may_leave(chunk):
                    self.threshold, self.threshold_cohort = worth, state
                    return chunk
                self._fresh.append(chunk)
            heapq.heappop(shortlist)
        return None

    def _score_fresh(self, now: float, may_leave: Callable[[Chunk], bool]) -> None:
        leaves = [chunk for chunk in dict.fromkeys(self._fresh) if chunk in self._places]
        self._fresh.clear()
        ready: list[Chunk] = []
        for chunk in leaves:
            (ready if may_leave(chunk) else self._fresh).append(chunk)
        if ready:
            for worth, chunk in zip(self._score_again(ready, self._tier, now), ready, strict=True):
                if worth <= self._cutoff:
                    heapq.heappush(self._shortlist, self._entry(worth, chunk))
            if len(self._shortlist) > _SAMPLE:
                self._shortlist.clear()

    def _rescore(self, now: float, may_leave: Callable[[Chunk], bool]) -> None:
        leaves = drawn = self._leaves
        if len(leaves) > _SAMPLE:
            # Each sweep takes the next of every so many leaves, so that all have their turn.
            stride = -(-len(leaves) // _SAMPLE)
            drawn = leaves[next(self._sweeps) % stride :: stride]
            drawn += [entry[2] for entry in self._shortlist] + list(self._fresh)
            drawn = [chunk for chunk in dict.fromkeys(drawn) if chunk in self._places]
        self._fresh.clear()
        ready: list[Chunk] = []
        for chunk in drawn:
            (ready if may_leave(chunk) else self._fresh).append(chunk)
        if not ready and len(leaves) > _SAMPLE:
            ready = list(islice(filter(may_leave, leaves), _SAMPLE))
        self._shortlist = []
        if not ready:
            return
        worths = self._score(ready, self._tier, now)
        order = sorted(range(len(ready)), key=worths.__getitem__)[:_SHORTLIST]
        self._shortlist = sorted(self._entry(worths[at], ready[at]) for at in order)
        self._cutoff = worths[order[-1]] if len(ready) > _SHORTLIST else math.inf
        self._uses_left = 1 + len(ready) // _LEAVES_PER_USE
        self._scored_at = now
        # Worth changes little while an age grows by a tenth.
        self._good_until = now + (now - ready[order[len(order) // 2]].used_at) / 10

    def _entry(self, worth: float, leaf: Chunk) -> _Entry:
        """A prefix with gaps has several leaves of one worth, and its last must go first."""
        return worth, (-leaf.info.start, next(self._serial)), leaf, leaf.state

    def _replace(self, leaf: Chunk, other: Chunk | None) -> None:
        place = self._places.pop(leaf)
        if other is None:
            other = self._leaves.pop()
            if other is leaf:
                return
        self._leaves[place] = other
        self._places[other] = place
