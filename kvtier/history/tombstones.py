"""When sessions were deleted, by digest. A late save or an old backup can't bring them back."""

import asyncio
import struct
from itertools import islice

from kvtier.history.database import Change, Delete, Put
from kvtier.history.database.journal import Journal

MAX_TOMBSTONES = 1_000_000
_PRUNED_AT_ONCE = 512
_KEY = b"deleted"
_STATE = struct.Struct("<qd")
# Big-endian, so that the keys of `deleted_order` sort by time.
_TIME = struct.Struct(">d")


class Tombstones:
    """Each is two keys with no value: the digest and then the time, and the other way round."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        with journal.database.snapshot() as snapshot:
            state = snapshot.get("state", _KEY)
        self._count, horizon = _STATE.unpack(state or bytes(_STATE.size))
        self.horizon: float = horizon
        """Deletes up to this time may have been forgotten."""

    def read(self, digest: bytes) -> float:
        """The time of the last delete, or 0. It blocks."""
        with self._journal.database.snapshot() as snapshot:
            keys = [key for key, _ in snapshot.rows("deleted", digest, 1) if key.startswith(digest)]
        return _TIME.unpack_from(keys[0], len(digest))[0] if keys else 0.0

    def move(self, digest: bytes, old_time: float, new_time: float) -> list[Change]:
        """What moves a tombstone forward. An `old_time` of 0 says that there is none yet."""
        if new_time <= old_time:
            return []
        self._count += not old_time
        at = _TIME.pack(new_time)
        return [
            *_removal(_TIME.pack(old_time) + digest),
            Put("deleted", digest + at, b""),
            Put("deleted_order", at + digest, b""),
            self._state(),
        ]

    async def prune(self) -> None:
        """Forget the oldest, where there are too many."""
        while (excess := self._count - MAX_TOMBSTONES) > 0:
            keys = await asyncio.to_thread(self._oldest, min(excess, _PRUNED_AT_ONCE))
            self._count = self._count - len(keys) if keys else 0
            self.horizon = max([self.horizon, *(_TIME.unpack_from(key)[0] for key in keys)])
            removals = [change for key in keys for change in _removal(key)]
            await self._journal.commit([*removals, self._state()])

    def _oldest(self, count: int) -> list[bytes]:
        return [key for key, _ in islice(self._journal.database.scan("deleted_order"), count)]

    def _state(self) -> Put:
        return Put("state", _KEY, _STATE.pack(self._count, self.horizon))


def _removal(by_time: bytes) -> list[Change]:
    by_digest = by_time[_TIME.size :] + by_time[: _TIME.size]
    return [Delete("deleted", by_digest, by_digest), Delete("deleted_order", by_time, by_time)]
