"""Tells the slower tiers what has been used, so that a restart keeps the order of eviction."""

from collections.abc import Sequence

from kvtier.cache.backends import Backing
from kvtier.eventloop.slices import in_slices
from kvtier.policy.index import Chunk


class Uses:
    def __init__(self, backings: Sequence[Backing]) -> None:
        self._backings = backings
        self._tails: set[Chunk] = set()

    def note(self, chain: Sequence[Chunk]) -> None:
        """Have the next `write` record the use of a chain."""
        tail = next((chunk for chunk in reversed(chain) if chunk.tiers), None)
        if self._backings and tail is not None:
            self._tails.add(tail)

    def discard(self, chunk: Chunk) -> None:
        self._tails.discard(chunk)

    async def write(self) -> None:
        tails, self._tails = self._tails, set()
        for backing in (backing for backing in self._backings if not backing.note):
            seen: set[Chunk] = set()
            by_second: dict[int, list[Chunk]] = {}
            async for tail in in_slices(tails):
                node: Chunk | None = tail
                is_implied = False
                while node is not None and node not in seen:
                    seen.add(node)
                    if backing.state.holds(node) and not (is_implied and node.children == 1):
                        by_second.setdefault(int(node.used_at), []).append(node)
                        # A start passes a use on to the ancestors, though a fork may outlive the
                        # branch. The bucket's collector passes nothing on.
                        is_implied = not backing.is_shared
                    node = node.parent
            for chunks in by_second.values():
                keys = [chunk.info.key for chunk in chunks]
                await backing.touch(keys, max(chunk.used_at for chunk in chunks))
