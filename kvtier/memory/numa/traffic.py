"""Counts the bytes that local workers copy to and from an arena, and those that cross nodes."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle, groupby
from typing import Literal

from kvtier.memory.numa.parts import Part
from kvtier.memory.pages import Nodes, PageRef

Operation = Literal["save", "restore"]


class NodeTraffic:
    def __init__(self, nodes: Collection[int], parts: Sequence[Part]) -> None:
        """`nodes` are all of the machine's. With fewer than two, nothing is counted."""
        self.copied_bytes = Counter[tuple[int, Operation]]()
        """By the worker's node."""
        self.crossed_bytes = Counter[tuple[int, Operation]]()
        """Those of them that lie in another node's part."""
        self.unbound_bytes = 0
        """Copied by workers that name no node."""
        self._nodes = frozenset(nodes)
        self._parts = parts
        self._ends = [part.offset + part.size_bytes for part in parts]

    def count(self, operation: Operation, nodes: Nodes, pages: PageRef) -> None:
        if len(self._nodes) < 2:
            return
        runs = pages.runs
        size_bytes = sum(size for _, size in runs)
        if not nodes or not self._nodes.issuperset(nodes):
            self.unbound_bytes += size_bytes
            return
        stripes, node, left = _stripes(nodes, size_bytes, pages.chunks), nodes[0], 0
        for offset, size in runs:
            end = offset + size
            while offset < end:
                if not left:
                    node, left = next(stripes)
                at = bisect_right(self._ends, offset)
                step = min(end - offset, self._ends[at] - offset, left)
                self.copied_bytes[node, operation] += step
                if self._parts[at].node != node:
                    self.crossed_bytes[node, operation] += step
                offset, left = offset + step, left - step


def _stripes(nodes: Nodes, size_bytes: int, chunks: int) -> Iterator[tuple[int, int]]:
    """The node and the size of each stretch of equal chunks that are laid end to end."""
    if len(set(nodes)) == 1:
        return iter([(nodes[0], size_bytes)])
    chunk_bytes, stripes, done_bytes, count = size_bytes // chunks, [], 0, 0
    for node, alike in groupby(nodes):
        count += len(list(alike))
        end = chunk_bytes * count // len(nodes)
        stripes.append((node, end - done_bytes))
        done_bytes = end
    return cycle(stripes)
