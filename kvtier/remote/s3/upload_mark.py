"""How far the uploads of KV have come, so that a restart can take up the rest from the disk."""

import contextlib
import struct
import time

from kvtier.cache import StateStore
from kvtier.core.errors import Damaged, Unavailable

_KEY = b"uploaded_until"
_ROW = struct.Struct("<d")


class UploadMark:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        row = None
        with contextlib.suppress(Damaged):
            row = store.read(_KEY)
        self.is_stored = row is not None
        self.at: float = _ROW.unpack_from(row)[0] if row else time.time()
        """No KV that was last used before this Unix time waits to be uploaded."""

    async def move(self, at: float) -> None:
        with contextlib.suppress(Unavailable):
            await self._store.write({_KEY: _ROW.pack(at)})
            self.at, self.is_stored = at, True
