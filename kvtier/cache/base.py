"""What the cache asks of its collaborators."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kvtier.policy.index import Chunk, TierState
from kvtier.tiers.base import Buffers

PEER = "peer"
MIN_READ_AHEAD_CHUNKS = 4

ChunkRead = tuple[Chunk, Buffers]


class ReadsHang(Exception):
    """Reads count as failed, but may write into their buffers until they have `ended`."""

    def __init__(self, ended: asyncio.Future[Any]) -> None:
        self.ended = ended


class ReadGroup(NamedTuple):
    """Reads that end together. Never cancel them: a thread writes into their buffers."""

    positions: Sequence[int]
    are_filled: asyncio.Future[list[bool]]
    """May raise `ReadsHang`."""


class ChunkSource(Protocol):
    """A tier that chunks are loaded from."""

    state: TierState

    @property
    def is_quiescent(self) -> bool:
        """Whether no bytes are on their way to it or from it."""

    @property
    def queued_bytes(self) -> tuple[int, int]:
        """What waits to be read, and about how much is overdue to be written."""

    def read_ahead_chunks(self, size_bytes: int) -> int:
        """Enough reads to keep it busy, and few enough that other restores get a turn."""

    def start_reads(self, reads: Sequence[ChunkRead]) -> Iterable[ReadGroup]:
        """For chunks that it holds. One that turns out to be lost leaves its `state`."""

    def drop(self, chunk: Chunk) -> None:
        """This daemon has no more use for the chunk, though others may have."""


class StateStore(Protocol):
    """Small rows that outlive a restart."""

    def read(self, key: bytes) -> bytes | None:
        """Blocks. Raises `Damaged`."""

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        """Blocks. A row that is damaged is None."""

    def write(self, rows: Mapping[bytes, bytes | None]) -> asyncio.Future[None]:
        """None deletes. Durable before any history that is saved later. Raises `Unavailable`."""


def default_read_ahead_chunks(size_bytes: int) -> int:
    return min(64, max(MIN_READ_AHEAD_CHUNKS, 16 * 2**20 // size_bytes))
