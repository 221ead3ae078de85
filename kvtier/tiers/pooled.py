"""Tiers that are a pool of pages which workers map, and so copy to and from for themselves."""

from collections.abc import Callable, Sequence

from kvtier.core.sharded import Sharded
from kvtier.memory.pages import PageAllocator, PageRef, whole_pages


class PooledTier:
    """For the daemon's loop alone."""

    name: str

    def __init__(self, size_bytes: int, on_release: Callable[[], None]) -> None:
        """`on_release` is called whenever some pages lose a reference."""
        self.allocator = PageAllocator(size_bytes, on_release)
        self.capacity_bytes = self.allocator.capacity_bytes
        self.stored: Sharded[PageRef] = Sharded()

    def footprint(self, size_bytes: int) -> int:
        return whole_pages(size_bytes)

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if (pages := self.stored.take(key)) is not None:
                pages.release()
