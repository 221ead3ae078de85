"""A pool is cut into small fixed pages, which are handed out in runs."""

import mmap

from kvtier._pages import PAGE_BYTES, PageAllocator, PageRef, PageTable

__all__ = [
    "PAGE_BYTES",
    "Nodes",
    "PageAllocator",
    "PageRef",
    "PageTable",
    "Scratch",
    "whole_pages",
]

Nodes = tuple[int, ...]
"""The NUMA node for each of a chunk's equal stripes. With none, any will do."""


def whole_pages(size_bytes: int) -> int:
    """`size_bytes` rounded up to a multiple of the page size."""
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


class Scratch(PageRef):
    """Private memory in place of a pool's pages. It goes with the last view of it."""

    def __init__(self, size_bytes: int) -> None:
        super().__init__()
        self.buffer = memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))

    def share(self) -> "Scratch":
        return self
