"""Tells the slower tiers what has been used, so that a restart keeps the order of eviction."""

from collections.abc import Sequence

from kvtier.cache.backends.backend import Backend
from kvtier.eventloop.slices import in_slices
from kvtier.policy.index import Chunk


class UseLog:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends
        self._tails: set[Chunk] = set()

    def note(self, chain: Sequence[Chunk]) -> None:
        """Have the next `write` record the use of a chain."""
        tail = next((chunk for chunk in reversed(chain) if chunk.tiers), None)
        if self._backends and tail is not None:
            self._tails.add(tail)

    async def write(self) -> None:
        tails, self._tails = self._tails, set()
        for backend in (one for one in self._backends if not one.queue.breaker.is_tripped):
            seen: set[Chunk] = set()
            by_second: dict[int, list[Chunk]] = {}
            async for tail in in_slices(tails):
                node: Chunk | None = tail
                is_implied = False
                while node is not None and node not in seen:
                    seen.add(node)
                    if backend.state.holds(node) and not (is_implied and node.children == 1):
                        by_second.setdefault(int(node.used_at), []).append(node)
                        # A start passes a use on to the ancestors, though a fork may outlive the
                        # branch. The bucket's collector passes nothing on.
                        is_implied = not backend.is_shared
                    node = node.parent
            for chunks in by_second.values():
                keys = [chunk.info.key for chunk in chunks]
                await backend.touch(keys, max(chunk.used_at for chunk in chunks))
