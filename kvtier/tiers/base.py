"""The interface of the tiers below host memory.

A tier keeps bytes under keys and decides nothing. The cache does the accounting, picks what
leaves, and calls these blocking methods from its threads. Every move has host pages at one end.
The caller guarantees that it never reads a key while it writes or deletes that key.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Protocol

from kvtier.core.chunks import ChunkInfo

Buffers = Sequence[memoryview]
"""Pieces of memory that, laid end to end, are exactly one chunk's bytes."""


class TierError(Exception):
    """The tier failed. It may work again later, and what it holds may be sound."""

    is_logged = False
    """Whether the bucket's or the drive's own `Outage` has counted it."""


def is_logged(error: BaseException | None) -> bool:
    """Whether the log already tells of the outage that caused this error."""
    while error is not None and not (isinstance(error, TierError) and error.is_logged):
        error = error.__context__
    return error is not None


class TierFull(TierError):
    """A write found no room although the accounting had some. Deleting chunks may help."""


class ChunkLost(TierError):
    """The chunk is absent or damaged. It can be deleted, and written again."""


StartedReads = Iterable[tuple[Sequence[int], Future[list[TierError | None]]]]
"""The reads that end together, by their positions, with each one's failure."""


class Tier(Protocol):
    name: str
    capacity_bytes: int
    """The caller keeps the sum of its chunks' footprints within this."""

    def footprint(self, size_bytes: int) -> int:
        """What a chunk of this size takes of the capacity. Does not block."""

    def scan(self) -> Iterable[tuple[ChunkInfo, float]]:
        """What an earlier run left, parents first, each with the Unix time of its last use."""

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        """Store the chunks, replacing any under the same keys.

        After a `TierError`, each of them is either whole or absent.
        """

    def read(self, chunk: ChunkInfo, into: Buffers) -> None:
        """Fill `into` with exactly what was written, or raise `TierError`."""

    def start_reads(self, reads: Sequence[tuple[ChunkInfo, Buffers]]) -> StartedReads:
        """As `read`, but it does not block. A tier is fast only with many reads under way."""

    def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        """Record a later use, for `scan` to report. Absent keys are ignored."""

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove the chunks. Absent keys are ignored."""

    def close(self) -> None: ...


def read_on(
    threads: Executor, tier: Tier, reads: Sequence[tuple[ChunkInfo, Buffers]]
) -> StartedReads:
    """`start_reads` for a tier that takes a thread for each read."""

    def read(chunk: ChunkInfo, into: Buffers) -> list[TierError | None]:
        try:
            tier.read(chunk, into)
        except TierError as error:
            return [error.with_traceback(None)]
        return [None]

    return [((at,), threads.submit(read, *one)) for at, one in enumerate(reads)]
