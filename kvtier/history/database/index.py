"""The stored sessions by name, in memory, since the file may hold no name in the clear."""

import threading
from collections.abc import Mapping
from itertools import islice

from sortedcontainers import SortedList

from kvtier.history.database.changes import digest_of

UNNAMED = b"\xff"
"""With a digest after it, this stands for a name that is lost to damage. It is no UTF-8."""
_SLOT_BYTES = 4
# One dict of millions would stop every thread while it grew.
_SHARDS = 256


def entry(slot: int | None, summary: bytes) -> bytes:
    """One object for both, which the garbage collector need not track."""
    return b"" if slot is None else slot.to_bytes(_SLOT_BYTES, "little") + summary


def slot_in(entry: bytes | None) -> int | None:
    return int.from_bytes(entry[:_SLOT_BYTES], "little") if entry else None


class SessionIndex:
    """One thread updates it, and any may read it."""

    def __init__(self, entries: Mapping[bytes, bytes]) -> None:
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(_SHARDS)]
        for key, found in entries.items():
            self._shard(key)[key] = found
        self._in_order = SortedList(entries)
        self._has_unnamed = bool(entries) and self._in_order[-1].startswith(UNNAMED)
        self._lock = threading.Lock()

    def _shard(self, key: bytes) -> dict[bytes, bytes]:
        return self._shards[hash(key) % _SHARDS]

    def get(self, key: bytes) -> bytes | None:
        found = self._shard(key).get(key)
        if found is None and self._has_unnamed:
            key = UNNAMED + digest_of(key)
            return self._shard(key).get(key)
        return found

    def summary(self, key: bytes) -> bytes:
        return (self.get(key) or b"")[_SLOT_BYTES:]

    def names(self, first: bytes, count: int) -> list[bytes]:
        with self._lock:
            return list(islice(self._in_order.irange(first), count))

    def update(self, entries: Mapping[bytes, bytes | None]) -> None:
        with self._lock:
            for key, found in entries.items():
                if self._has_unnamed:
                    self._remove(UNNAMED + digest_of(key))
                if found is None:
                    self._remove(key)
                    continue
                if key not in self._shard(key):
                    self._in_order.add(key)
                self._shard(key)[key] = found

    def _remove(self, key: bytes) -> None:
        if self._shard(key).pop(key, None) is not None:
            self._in_order.remove(key)
