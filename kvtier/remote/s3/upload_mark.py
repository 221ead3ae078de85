"""How far the uploads of KV have come, so that a restart can take up the rest from the disk."""

import contextlib
import struct
import time

from kvtier.core.errors import Unavailable
from kvtier.history.database import Damaged, Put
from kvtier.history.journal import Journal

_KEY = b"uploaded_until"
_ROW = struct.Struct("<d")


class UploadMark:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        row = None
        with contextlib.suppress(Damaged), journal.database.snapshot() as snapshot:
            row = snapshot.get("state", _KEY)
        self.is_stored = row is not None
        self.at: float = _ROW.unpack_from(row)[0] if row else time.time()
        """No KV that was last used before this Unix time waits to be uploaded."""

    async def move(self, at: float) -> None:
        with contextlib.suppress(Unavailable):
            await self._journal.commit([Put("state", _KEY, _ROW.pack(at))])
            self.at, self.is_stored = at, True
