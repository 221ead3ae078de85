"""What a daemon remembers of its part in a bucket."""

import math
import secrets

from kvtier.history.database import Put
from kvtier.history.database.journal import Journal
from kvtier.tiers.bucket import Bucket
from kvtier.wire.v1.records_pb2 import BucketStateRecord

_KEY = b"bucket"


class BucketState:
    """The record changes in memory, and `write` follows. An older one only costs more checks."""

    def __init__(self, journal: Journal, bucket: Bucket, grace_seconds: float = math.inf) -> None:
        self.clock, url = bucket.clock, bucket.identity
        self.grace_seconds = grace_seconds
        """For how long the daemon may serve without news of deletes and invalidations."""
        self._journal = journal
        with journal.database.snapshot() as snapshot:
            self._written = snapshot.get("state", _KEY) or b""
        self.record = BucketStateRecord.FromString(self._written)
        if self.record.bucket != url:
            self.record = BucketStateRecord(bucket=url, writer=secrets.randbits(63) + 1)
        self.clock.assume(self.record.clock_ahead_seconds)
        if not self.record.epochs_read_at:
            self.record.epochs_read_at = self.record.deletes_read_at = self.clock.now()

    @property
    def may_serve_kv(self) -> bool:
        return self.seconds_since(self.record.epochs_read_at) <= self.grace_seconds

    def seconds_since(self, at: float) -> float:
        """A time in the future shows that the clock was set back, and is trusted no longer."""
        return abs(self.clock.now() - at)

    async def write(self) -> None:
        self.record.clock_ahead_seconds = round(self.clock.ahead_seconds(), 1)
        if (row := self.record.SerializeToString()) != self._written:
            await self._journal.commit([Put("state", _KEY, row)])
            self._written = row
