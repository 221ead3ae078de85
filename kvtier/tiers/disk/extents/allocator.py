"""Which blocks of a drive's extent files are free. No I/O."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedList

from kvtier.tiers.disk.record import Extent


def gaps(used: NDArray[np.int64], end_block: int) -> list[Extent]:
    """What the extents, which are in block order, leave free before `end_block`."""
    firsts = np.append(0, used[:, 0] + used[:, 1])
    lengths = np.append(used[:, 0], end_block).clip(max=end_block) - firsts
    return list(map(Extent, firsts[lengths > 0].tolist(), lengths[lengths > 0].tolist()))


class Allocator:
    """Best fit. A chunk that fits no free extent takes several, so fragmentation refuses nothing.

    Blocks are always taken from the front of a free extent. So a header that a crash left in free
    space is overwritten before any block that it claims, and `recovery` can trust its length.
    """

    def __init__(self, free: Sequence[Extent]) -> None:
        """No two of the extents touch."""
        self.free_blocks = sum(blocks for _, blocks in free)
        self._by_first = dict(free)
        self._by_end = {first + blocks: first for first, blocks in free}
        self._by_length = SortedList((blocks, first) for first, blocks in free)

    @property
    def longest_blocks(self) -> int:
        return self._by_length[-1][0] if self._by_length else 0

    def allocate(self, counts: Sequence[int]) -> list[list[Extent]]:
        """Extents for chunks of these many blocks, side by side as far as can be. They must fit."""
        if (total := sum(counts)) <= self.longest_blocks:
            firsts = accumulate(counts, initial=self._take(total).first_block)
            return [[extent] for extent in map(Extent, firsts, counts)]
        if half := len(counts) // 2:
            return self.allocate(counts[:half]) + self.allocate(counts[half:])
        extents = []
        while total:
            extents.append(self._take(min(total, self.longest_blocks)))
            total -= extents[-1].blocks
        return [extents]

    def free(self, first: int, blocks: int) -> None:
        if first + blocks in self._by_first:
            blocks += self._remove(first + blocks)
        if first in self._by_end:
            first = self._by_end[first]
            blocks += self._remove(first)
        self._add(first, blocks)

    def _take(self, blocks: int) -> Extent:
        _, first = self._by_length[self._by_length.bisect_left((blocks, 0))]
        if left := self._remove(first) - blocks:
            self._add(first + blocks, left)
        return Extent(first, blocks)

    def _add(self, first: int, blocks: int) -> None:
        self._by_first[first], self._by_end[first + blocks] = blocks, first
        self._by_length.add((blocks, first))
        self.free_blocks += blocks

    def _remove(self, first: int) -> int:
        blocks = self._by_first.pop(first)
        del self._by_end[first + blocks]
        self._by_length.remove((blocks, first))
        self.free_blocks -= blocks
        return blocks
