"""The extension built from native/disk. Rows have the layouts of kvtier/tiers/disk/record.py."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

def read(
    fds: Sequence[tuple[int, int]],
    file_blocks: int,
    locations: NDArray[Any],
    fragments: dict[int, bytes],
    buffers: Sequence[Sequence[memoryview]] | None,
    /,
) -> list[int]:
    """Each chunk's errno, or 0. A wrong checksum is EBADMSG. With no buffers it only checks.

    `fds` has each file with O_DIRECT and without. `fragments` has, by serial, the extents of the
    chunks that have several.
    """

def write(
    fds: Sequence[tuple[int, int]],
    file_blocks: int,
    records: NDArray[Any],
    fragments: dict[int, bytes],
    buffers: Sequence[Sequence[memoryview]],
    seed: int,
    /,
) -> None:
    """Fills in the records' checksums, and seals the headers with `seed`."""

def zero_blocks(fds: Sequence[tuple[int, int]], file_blocks: int, blocks: list[int], /) -> None: ...
def erase_range(fd: int, offset_bytes: int, size_bytes: int, /) -> None:
    """Have the file system give zeros for the range, without writing them."""

def seals(records: NDArray[Any], seed: int, /) -> bytes:
    """The seal that each record should have, as a uint64."""

class LocationTable:
    """Locations by key. Each call holds the GIL throughout, so threads need no lock."""

    def __len__(self) -> int: ...
    def put(self, records: NDArray[Any], /) -> None: ...
    def find(self, keys: bytes, /) -> bytes:
        """A location for each of the keys, which lie end to end. It is zeros for an absent one."""

    def pop(self, keys: bytes, /) -> bytes: ...
    def rows(self, start: int, count: int, /) -> bytes:
        """Locations in no order. A `pop` moves the last row into the place that it frees."""
