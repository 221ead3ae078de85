"""Tiers that are a pool of pages which workers map, and so copy to and from for themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from kvtier.core.chunks import ChunkInfo, Run
from kvtier.core.sharded import Sharded
from kvtier.memory.pages import PageAllocator, PageRef, whole_pages
from kvtier.tiers.base import Buffers, ChunkLost, TierFull


class PooledTier(ABC):
    """`fill` and `drain` may run on any thread. All else is for the daemon's loop."""

    name: str

    def __init__(self, size_bytes: int, on_release: Callable[[], None]) -> None:
        """`on_release` is called whenever some pages lose a reference."""
        self.allocator = PageAllocator(size_bytes, on_release)
        self.capacity_bytes = self.allocator.capacity_bytes
        self.stored: Sharded[PageRef] = Sharded()

    @abstractmethod
    def fill(self, runs: Sequence[Run], source: Buffers) -> None:
        """Copy host memory into the runs."""

    @abstractmethod
    def drain(self, runs: Sequence[Run], into: Buffers) -> None:
        """Copy the runs into host memory."""

    def footprint(self, size_bytes: int) -> int:
        return whole_pages(size_bytes)

    def scan(self) -> Iterable[tuple[ChunkInfo, float]]:
        return ()

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        for chunk, source in chunks:
            self.delete([chunk.key])
            if (pages := self.allocator.allocate(chunk.size_bytes)) is None:
                raise TierFull(f"the {self.name} tier has no free pages")
            with pages:
                self.fill(pages.runs, source)
                self.stored[chunk.key] = pages.share()

    def read(self, chunk: ChunkInfo, into: Buffers) -> None:
        pages = self.stored.get(chunk.key)
        if pages is None or sum(run.size_bytes for run in pages.runs) != chunk.size_bytes:
            raise ChunkLost(f"the {self.name} tier does not hold chunk {chunk.key.hex()}")
        self.drain(pages.runs, into)

    def touch(self, keys: Sequence[bytes], used_at: float) -> None:  # noqa: B027
        """A pool does not outlive the daemon, so there is nothing to record."""

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if (pages := self.stored.take(key)) is not None:
                pages.release()

    def close(self) -> None:
        self.stored.clear()
