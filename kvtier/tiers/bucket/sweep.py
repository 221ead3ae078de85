"""A listing that the daemons on a bucket share, so that each object is listed once in a round.

The names must go on in random hex digits after their prefix. A daemon takes the next slice of them
with a conditional write of one small object, and no slice is given back: if its daemon fails, the
next round covers it.
"""

import re
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from kvtier.tiers.bucket import sealed
from kvtier.tiers.bucket.errors import PreconditionFailed
from kvtier.wire.v1.ledger_pb2 import SweepRecord

if TYPE_CHECKING:
    from kvtier.tiers.bucket.bucket import Bucket

SLICE_OBJECTS = 2**16
_SAMPLE_OBJECTS = 1000
_END = 16**8


class Slice(NamedTuple):
    after: str
    before: str


class Sweep:
    def __init__(self, bucket: "Bucket", name: str, prefix: str | None, daemon: int) -> None:
        """Without a `prefix`, a round is one slice. `daemon` may be the same after a restart."""
        self._bucket = bucket
        self._name = f"sweeps/{name}"
        self._prefix = prefix or ""
        self._is_sliced = prefix is not None
        self._daemon = daemon
        self._has_taken = False

    def take(self, period_seconds: float) -> Slice | None:
        """None if this period's round is over, or another daemon was quicker. Blocks."""
        if self._next(period_seconds)[0].position >= _END:
            return None
        width = self._width() if self._is_sliced else _END
        # Again, so that the write follows its read closely.
        record, etag = self._next(period_seconds)
        if (low := record.position) >= _END:
            return None
        record.position, record.taken_by = min(low + width, _END), self._daemon
        try:
            sealed.replace(self._bucket, self._name, record, etag)
        except PreconditionFailed:
            return None
        self._has_taken = True
        end = "g" if record.position == _END else f"{record.position:08x}"
        return Slice(f"{self._prefix}{low:08x}", self._prefix + end)

    def _next(self, period_seconds: float) -> tuple[SweepRecord, str]:
        try:
            record, etag = sealed.read(self._bucket, self._name, SweepRecord)
        except sealed.DamagedObject as error:
            record, etag = None, error.etag
        now = self._bucket.clock.now()
        if record is None:
            return SweepRecord(began_at=now), etag
        # What this daemon had found before a restart is lost, and it may be the only one.
        is_forgotten = record.taken_by == self._daemon and not self._has_taken
        is_fresh = abs(now - record.began_at) < period_seconds and not is_forgotten
        return record if record.position < _END or is_fresh else SweepRecord(began_at=now), etag

    def _width(self) -> int:
        """Names are spread evenly, so the first page shows how densely they lie."""
        page = list(islice(self._bucket.list(self._prefix), _SAMPLE_OBJECTS))
        if len(page) < _SAMPLE_OBJECTS:
            return _END
        digits = re.match("[0-9a-f]{8}", page[-1].key.removeprefix(self._prefix))
        return (int(digits[0], 16) + 1) * SLICE_OBJECTS // _SAMPLE_OBJECTS if digits else _END
