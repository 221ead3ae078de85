"""Host memory that holds chunks, addressed by runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from kvtier.core.chunks import Run


class HostMemory(Protocol):
    @property
    def buffer(self) -> memoryview:
        """All of the pool, as flat bytes. It keeps the memory alive."""


class BufferPool:
    """A pool over any contiguous buffer, for a transport to stage chunks in."""

    def __init__(self, data: Any) -> None:
        self.buffer = memoryview(data).cast("B")
        self.size_bytes = len(self.buffer)

    def views(self, runs: Iterable[Run]) -> list[memoryview]:
        return slice_runs(self.buffer, runs)


def slice_runs(buffer: memoryview, runs: Iterable[Run]) -> list[memoryview]:
    return [buffer[offset : offset + size] for offset, size in check_runs(runs, len(buffer))]


def masked_views(buffer: memoryview, runs: Iterable[Run], hidden: list[Run]) -> list[memoryview]:
    """`slice_runs`, with zeros in place of the `hidden` runs, which do not overlap."""
    hidden, views = sorted(hidden), list[memoryview]()
    zeros = memoryview(bytes(max(size for _, size in hidden)))
    for low, size in check_runs(runs, len(buffer)):
        high = low + size
        span = bisect_right(hidden, low, key=sum), bisect_left(hidden, (high,))
        for offset, hidden_bytes in hidden[slice(*span)]:
            first, end = max(offset, low), min(offset + hidden_bytes, high)
            views += buffer[low:first], zeros[: end - first]
            low = end
        views.append(buffer[low:high])
    return list(filter(None, views))


def check_runs(runs: Iterable[Run], pool_bytes: int) -> list[Run]:
    checked = list(runs)
    for offset, size in checked:
        if not 0 <= offset <= offset + size <= pool_bytes:
            raise ValueError(
                f"a run of {size} bytes at {offset} lies outside a pool of {pool_bytes} bytes"
            )
    return checked


def runs_within(runs: Iterable[Run], low: int, high: int) -> Iterator[Run]:
    """Where the bytes `low..high` lie, of the runs laid end to end."""
    for offset, size in runs:
        first, end = max(low, 0), min(high, size)
        if first < end:
            yield Run(offset + first, end - first)
        low, high = low - size, high - size
        if high <= 0:
            return
