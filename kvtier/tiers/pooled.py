"""Tiers that are a pool of pages which workers map, and so copy to and from for themselves."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from kvtier.memory.pages import Nodes, PageAllocator, PageRef, PageTable, whole_pages


class PooledTier:
    """For the daemon's loop alone."""

    name: str

    def __init__(
        self, size_bytes: int, on_release: Callable[[], None], parts: Sequence[tuple[int, int]] = ()
    ) -> None:
        """`on_release` is called whenever some pages lose a reference."""
        self.allocator = PageAllocator(size_bytes, on_release, parts)
        self.capacity_bytes = self.allocator.capacity_bytes
        self.stored = PageTable(self.allocator)

    def footprint(self, size_bytes: int) -> int:
        return whole_pages(size_bytes)

    def allocate(self, size_bytes: int, nodes: Nodes, count: int) -> PageRef | None:
        """Pages for as many of `count` chunks as fit."""
        return self.allocator.allocate(size_bytes, nodes, count)

    def bytes_to_evict(self, wanted_bytes: int, nodes: Nodes) -> int:
        """Before so many are allocated. Unless it is more than 0, nothing should leave."""
        return wanted_bytes - self.allocator.free_bytes

    def keys(self) -> Iterator[bytes]:
        """In no order. The tier may change meanwhile, and a key given may have just left it."""
        return chain.from_iterable(map(self.stored.keys_from, range(256)))

    def delete(self, keys: Sequence[bytes]) -> None:
        self.stored.delete(list(keys))
