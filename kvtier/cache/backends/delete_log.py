"""The deletes that one tier must finish even after a restart, as durable rows."""

import asyncio
import struct
from collections.abc import Sequence
from functools import partial
from itertools import islice

from kvtier.cache.base import StateStore
from kvtier.core.chunks import ChunkInfo

# What a tier needs beside the key to find a chunk: its parent, its namespace and its start.
_ROW = struct.Struct("<32s32sQ")
# Most deletes are over sooner than this, and then cost no commit.
_DELAY_SECONDS = 0.25


class PendingDeleteLog:
    def __init__(self, store: StateStore, tier: str) -> None:
        self._store = store
        self._prefix = f"delete/{tier}/".encode()
        self._unwritten: dict[bytes, ChunkInfo] = {}
        self._commit: asyncio.Future[None] | None = None
        """The latest, which ends after all before it."""
        self._timer: asyncio.TimerHandle | None = None

    def read(self, limit: int | None) -> dict[bytes, ChunkInfo | None]:
        """Blocks. A row that is damaged still tells its key."""
        prefix, found = self._prefix, dict[bytes, ChunkInfo | None]()
        for name, row in islice(self._store.scan(prefix), limit):
            key = name.removeprefix(prefix)
            found[key] = None
            if row is not None:
                parent, namespace, start = _ROW.unpack_from(row)
                found[key] = ChunkInfo(key, parent, namespace, start, 0, 0)
        return found

    def add(self, info: ChunkInfo) -> None:
        self._unwritten[info.key] = info
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.write)

    def write(self) -> None:
        """Commit what was added. It is durable before any history that is saved later."""
        self.close()
        if self._unwritten:
            infos, self._unwritten = self._unwritten, {}
            self._commit = self._store.write(
                {
                    self._prefix + key: _ROW.pack(it.parent, it.namespace, it.start)
                    for key, it in infos.items()
                }
            )
            self._commit.add_done_callback(partial(self._keep_if_failed, infos))

    def _keep_if_failed(self, infos: dict[bytes, ChunkInfo], commit: asyncio.Future[None]) -> None:
        if commit is self._commit:
            self._commit = None
        if commit.exception():
            self._unwritten |= infos

    async def sync(self) -> None:
        """`write`, and wait. On a full disk the deletes go ahead without their rows."""
        self.write()
        if self._commit:
            await asyncio.wait([self._commit])

    async def remove(self, keys: Sequence[bytes]) -> None:
        """Raises `Unavailable`."""
        if self._commit:
            await asyncio.wait([self._commit])
        written = [key for key in keys if self._unwritten.pop(key, None) is None]
        if written:
            await self._store.write({self._prefix + key: None for key in written})
        for key in written:
            self._unwritten.pop(key, None)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
