"""The keys that wait to be deleted from one tier."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import filterfalse, islice, repeat

from kvtier.cache.backends.delete_log import PendingDeleteLog
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Damaged, Unavailable
from kvtier.core.sharded import Sharded
from kvtier.eventloop.key_watch import KeyWatch
from kvtier.tiers.base import TierError

_BATCH_KEYS = 1024
_DEFERRED_BATCH_KEYS = 512

Remove = Callable[[Sequence[bytes], Sequence[ChunkInfo]], Awaitable[None]]
"""Deletes the keys from the tier, given what is known of some. Raises `TierError`."""


class DeleteQueue:
    """A key stays here until it is gone from the tier and the log, and is written only after that.

    So a delete that a restart takes up never meets a chunk that was saved again.

    An `invalidate` or a `kv_ttl` can leave a million keys, which take a disk minutes to delete.
    Those are deferred: they go a batch at a time, between the writes and the other deletes. They
    need no log, since the next run finds them retired or expired too.
    """

    def __init__(
        self, name: str, log: PendingDeleteLog, wake: Callable[[], None], max_keys: int | None
    ) -> None:
        """Takes up what an earlier run left. Beyond `max_keys`, keys wait in the log alone."""
        self.log = log
        self.deferred_bytes = 0
        self.deleted = KeyWatch()
        self._name = name
        self._wake = wake
        self._max_keys = max_keys
        self._due: OrderedDict[bytes, int] = OrderedDict()
        """To be deleted before the next write, each with its place in the queue."""
        self._last_place = 0
        self._logged: dict[bytes, ChunkInfo | None] = {}
        self._has_overflow = False
        self._deferred: Sharded[int] = Sharded()
        self._progressed = asyncio.Event()
        self._failures, self._failure = 0, ""
        self._take_up(log.read(max_keys))

    def __bool__(self) -> bool:
        return bool(self._due or self.deferred_bytes or self._has_overflow)

    def __contains__(self, key: bytes) -> bool:
        """While some keys are in the log alone, any may be."""
        if key in self._due or self._has_overflow:
            return True
        return bool(self.deferred_bytes) and key in self._deferred

    def add(self, key: bytes) -> None:
        """For a copy that would do no harm if a restart found it."""
        self._last_place += 1
        self._due.setdefault(key, self._last_place)
        self._wake()

    def erase(self, infos: Sequence[ChunkInfo]) -> None:
        """For KV that a session has given up, which must go whatever happens."""
        new = {info.key: info for info in infos if info.key not in self._logged}
        for info in new.values():
            self.log.add(info)
        for key in new if self.deferred_bytes else ():
            self.expedite(key)
        if self._max_keys is not None and (room := self._max_keys - len(self._due)) < len(new):
            self._has_overflow = True
            new = dict(islice(new.items(), max(room, 0)))
        self._logged.update(new)
        self._last_place += 1
        self._due.update(zip(filterfalse(self._due.__contains__, new), repeat(self._last_place)))
        self._wake()

    def defer(self, key: bytes, footprint_bytes: int) -> None:
        """As `add`, but if there are many such, `finish` does not wait for it."""
        if self.deferred_bytes or len(self._due) >= _DEFERRED_BATCH_KEYS:
            self.deferred_bytes += footprint_bytes - self._deferred.get(key, 0)
            self._deferred[key] = footprint_bytes
            self._wake()
        else:
            self.add(key)

    def expedite(self, key: bytes) -> None:
        """Make the key due, if it was deferred."""
        if self.deferred_bytes and key in self._deferred:
            self.deferred_bytes -= self._deferred.pop(key)
            self.add(key)

    def expedite_batch(self) -> None:
        if self.deferred_bytes:
            for key in list(islice(self._deferred, _DEFERRED_BATCH_KEYS)):
                self.expedite(key)

    async def finish(self) -> None:
        """Wait for the keys that are due now. Raises `Unavailable` if a delete fails."""
        # A key that was deleted, and is added again after a failed write, has a later place.
        place, failures = self._last_place, self._failures
        while self._has_overflow or next(iter(self._due.values()), place + 1) <= place:
            await self._progress(failures)

    async def finish_deferred(self) -> None:
        failures = self._failures
        while self.deferred_bytes:
            await self._progress(failures)
        await self.finish()

    async def _progress(self, failures: int) -> None:
        await self._progressed.wait()
        if self._failures != failures:
            raise Unavailable(f"the {self._name} tier fails: {self._failure}")

    async def drain(self, remove: Remove) -> None:
        """Delete all that is due. For the one task that changes the tier. Raises `TierError`."""
        while self._due or self._has_overflow:
            try:
                await (self._delete_batch(remove) if self._due else self._take_overflow())
            except (TierError, Unavailable, Damaged) as error:
                self._failures, self._failure = self._failures + 1, str(error)
                raise TierError(str(error)) from error
            finally:
                self._progressed.set()
                self._progressed.clear()

    async def _delete_batch(self, remove: Remove) -> None:
        keys = list(islice(self._due, _BATCH_KEYS))
        await remove(keys, list(filter(None, map(self._logged.get, keys))))
        # More of them may be erased during the commit.
        while logged := [key for key in keys if key in self._logged]:
            await self.log.remove(logged)
            for key in logged:
                del self._logged[key]
        for key in keys:
            del self._due[key]
        self.deleted.note(keys)

    async def _take_overflow(self) -> None:
        await self.log.sync()
        rows = await asyncio.to_thread(self.log.read, self._max_keys)
        # Only a read that finds nothing, with nothing added meanwhile, has surely found all.
        self._has_overflow = bool(rows or self._due)
        self._take_up(rows)

    def _take_up(self, rows: Mapping[bytes, ChunkInfo | None]) -> None:
        self._has_overflow |= len(rows) == self._max_keys
        self._logged.update(rows)
        for key in rows:
            self.add(key)
