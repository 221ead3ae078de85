"""A filter of keys in shared memory. The daemon writes it, and workers read it without a lock."""

import mmap
import os
from typing import Self

from kvtier import _filter, memfd

# With a million keys it takes about 1 in 70 absent ones for present, which only costs a call.
SIZE_BYTES = 16 * 2**20


class KeyFilter:
    """It never takes a present key for absent. Keys are hashes."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    @classmethod
    def attach(cls, fd: int) -> Self:
        """For reading. The caller keeps `fd`."""
        return cls(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))

    def may_hold_any(self, keys: list[bytes]) -> bool:
        return _filter.has_any(self._memory, keys)


class OwnedKeyFilter(KeyFilter):
    """The daemon's `Presence`."""

    def __init__(self, size_bytes: int = SIZE_BYTES) -> None:
        self.fd = memfd.create_sealed("kvtier-filter", size_bytes)
        # Keys fall anywhere, so the first thousands would each pay for a page.
        super().__init__(mmap.mmap(self.fd, size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE))

    def add(self, keys: list[bytes]) -> None:
        _filter.add(self._memory, keys)

    def remove(self, keys: list[bytes]) -> None:
        _filter.remove(self._memory, keys)

    def close(self) -> None:
        os.close(self.fd)
