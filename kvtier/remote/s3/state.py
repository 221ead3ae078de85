"""What a daemon remembers of its part in a bucket."""

import math
import secrets
import time

from kvtier.history.database import Put
from kvtier.history.database.journal import Journal
from kvtier.wire.v1.records_pb2 import BucketStateRecord

_KEY = b"bucket"


class BucketState:
    """The record changes in memory, and `write` follows. An older one only costs more checks."""

    def __init__(self, journal: Journal, url: str, grace_seconds: float = math.inf) -> None:
        self.grace_seconds = grace_seconds
        """For how long the daemon may serve without news of deletes and invalidations."""
        self._journal = journal
        with journal.database.snapshot() as snapshot:
            self._written = snapshot.get("state", _KEY) or b""
        self.record = BucketStateRecord.FromString(self._written)
        if self.record.bucket != url:
            self.record = BucketStateRecord(bucket=url, writer=secrets.randbits(63) + 1)
        if not self.record.epochs_read_at:
            self.record.epochs_read_at = self.record.deletes_read_at = time.time()

    @property
    def may_serve_kv(self) -> bool:
        return time.time() - self.record.epochs_read_at <= self.grace_seconds

    async def write(self) -> None:
        if (row := self.record.SerializeToString()) != self._written:
            await self._journal.commit([Put("state", _KEY, row)])
            self._written = row
