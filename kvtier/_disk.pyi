"""The extension built from native/disk. Rows have the layouts of kvtier/tiers/disk/record.py."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from kvtier.core.chunks import ChunkInfo

class Flag:
    """One that native code can test without the GIL."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...

class Scheduler:
    """Keeps a drive's reads in order, with about 32 MiB under way."""

    def favour_reads(self, seconds: float, /) -> None:
        """For so long, writes to these files pause whenever a read is under way."""

_Files = tuple[Sequence[tuple[int, int]], int, Scheduler]
"""Each file with O_DIRECT and without, the blocks that one file holds, and the scheduler."""

def read(
    files: _Files,
    locations: NDArray[Any],
    fragments: dict[int, bytes],
    buffers: Sequence[Sequence[memoryview]] | None,
    /,
) -> list[int]:
    """Each chunk's errno, or 0. A wrong checksum is EBADMSG. With no buffers it only checks.

    `fragments` has, by serial, the extents of the chunks that have several.
    """

def write(
    files: _Files,
    records: NDArray[Any],
    fragments: dict[int, bytes],
    buffers: Sequence[Sequence[memoryview]],
    seed: int,
    abandoned: Flag,
    /,
) -> None:
    """Fills in the records' checksums, and seals the headers with `seed`.

    A checksum that is finished after `abandoned` was set raises ETIMEDOUT, and is in no header.
    """

def wipe_headers(files: _Files, locations: NDArray[Any], /) -> None:
    """Zero the record in each header, and leave the chunk's bytes readable."""

def erase_range(fd: int, offset_bytes: int, size_bytes: int, /) -> None:
    """Have the file system give zeros for the range, without writing them."""

def seals(records: NDArray[Any], seed: int, /) -> bytes:
    """The seal that each record should have, as a uint64."""

def chunk_infos(
    records: NDArray[Any], kind: type[ChunkInfo], /
) -> tuple[list[ChunkInfo], list[float]]:
    """Each record's chunk, and its last use. Neighbours share the objects of equal values."""

class LocationTable:
    """Locations by key. Each call holds the GIL throughout, so threads need no lock."""

    def __len__(self) -> int: ...
    def put(self, records: NDArray[Any], /) -> None: ...
    def find(self, keys: bytes, /) -> bytes:
        """A location for each of the keys, which lie end to end. It is zeros for an absent one."""

    def pop(self, keys: bytes, /) -> bytes: ...
    def rows(self, start: int, count: int, /) -> bytes:
        """Locations in no order. A `pop` moves the last row into the place that it frees."""
