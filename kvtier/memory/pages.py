"""Cuts a pool into small fixed pages, and hands them out in runs."""

import mmap
import struct
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from functools import partial
from types import TracebackType

from kvtier.core.chunks import Run

PAGE_BYTES = 16 * 1024
_RUN = struct.Struct("QQ")
_run = partial(tuple.__new__, Run)


def whole_pages(size_bytes: int) -> int:
    """`size_bytes` rounded up to a multiple of the page size."""
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


class _Pages:
    """One for each chunk in a pool, so it is kept small: bytes cost less than tuples of ints."""

    __slots__ = ("allocator", "packed", "ref_count")

    def __init__(self, allocator: "PageAllocator", packed: bytes) -> None:
        self.allocator = allocator
        self.packed = packed
        self.ref_count = 0


class PageRef:
    """Keeps some pages from being reused. They are free once their last reference is released."""

    __slots__ = ("_pages",)

    def __init__(self, pages: _Pages) -> None:
        pages.ref_count += 1
        self._pages: _Pages | None = pages

    @property
    def runs(self) -> tuple[Run, ...]:
        return tuple(map(_run, self.pairs()))

    def pairs(self) -> Iterator[tuple[int, int]]:
        """The runs as plain tuples, for what is done once for each chunk of a transfer."""
        return _RUN.iter_unpack(self._pages.packed if self._pages else b"")

    @property
    def is_shared(self) -> bool:
        return self._pages is not None and self._pages.ref_count > 1

    def share(self) -> "PageRef":
        """Another reference to the same pages."""
        if self._pages is None:
            raise RuntimeError("a released reference can't be shared")
        return PageRef(self._pages)

    def release(self) -> None:
        """Harmless if repeated."""
        pages, self._pages = self._pages, None
        if pages is not None:
            pages.ref_count -= 1
            if not pages.ref_count:
                pages.allocator._free(pages.packed)
            pages.allocator.on_release()

    def __enter__(self) -> "PageRef":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()


class Scratch(PageRef):
    """Private memory in place of a pool's pages. It goes with the last view of it."""

    __slots__ = ("buffer",)

    def __init__(self, size_bytes: int) -> None:
        self._pages = None
        self.buffer = memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))

    def share(self) -> "Scratch":
        return self


class PageAllocator:
    """Best fit, so a chunk is one run wherever one is long enough. For one thread."""

    def __init__(self, size_bytes: int, on_release: Callable[[], None] = lambda: None) -> None:
        self.capacity_bytes = size_bytes - size_bytes % PAGE_BYTES
        self.free_bytes = 0
        self.on_release = on_release
        self._offsets: dict[int, set[int]] = {}
        """Of the free runs, by their size."""
        self._sizes: list[int] = []
        """Its keys in order. They are few, since their sum is at most the capacity."""
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        if self.capacity_bytes:
            self._add(0, self.capacity_bytes)

    def allocate(self, size_bytes: int) -> PageRef | None:
        """Runs that add up to exactly `size_bytes`, or None if too few pages are free."""
        if whole_pages(size_bytes) > self.free_bytes:
            return None
        packed, sizes = bytearray(), self._sizes
        while size_bytes:
            free = sizes[bisect_left(sizes, size_bytes, hi=len(sizes) - 1)]
            offset = self._offsets[free].pop()
            self._remove(offset)
            taken = min(size_bytes, free)
            if rest := free - whole_pages(taken):
                self._add(offset + free - rest, rest)
            packed += _RUN.pack(offset, taken)
            size_bytes -= taken
        return PageRef(_Pages(self, bytes(packed)))

    def _free(self, packed: bytes) -> None:
        for offset, size_bytes in _RUN.iter_unpack(packed):
            size_bytes = whole_pages(size_bytes)
            if offset + size_bytes in self._size_at:
                size_bytes += self._remove(offset + size_bytes)
            if offset in self._start_of:
                offset = self._start_of[offset]
                size_bytes += self._remove(offset)
            self._add(offset, size_bytes)

    def _add(self, offset: int, size_bytes: int) -> None:
        if size_bytes not in self._offsets:
            self._offsets[size_bytes] = set()
            insort(self._sizes, size_bytes)
        self._offsets[size_bytes].add(offset)
        self._size_at[offset] = size_bytes
        self._start_of[offset + size_bytes] = offset
        self.free_bytes += size_bytes

    def _remove(self, offset: int) -> int:
        size_bytes = self._size_at.pop(offset)
        self._offsets[size_bytes].discard(offset)
        if not self._offsets[size_bytes]:
            del self._offsets[size_bytes]
            del self._sizes[bisect_left(self._sizes, size_bytes)]
        del self._start_of[offset + size_bytes]
        self.free_bytes -= size_bytes
        return size_bytes
