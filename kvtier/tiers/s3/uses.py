"""When chunks were last used, shared between daemons.

S3 can't touch an object short of copying it. So each daemon gathers its uses in memory, and now
and then adds those of a range to the bucket as one immutable note. The range's next collection
merges its notes into one.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from kvtier.tiers.bucket import Bucket, Listed
from kvtier.tiers.s3.objects import ROOT, id_of

NOTES = ROOT + "uses/"
"""Directly under this lie the notes of 0.1.0, which may name any chunk. It reads all others too."""
_OF_RANGES = NOTES + "r/"
USE = np.dtype([("id", "<u8"), ("used_at", "<f8")])
"""An id is the first 8 bytes of a key. A collision costs only a wrong time of use."""
Uses = NDArray[np.void]

_MAX_PENDING = 2**18


def latest(uses: Uses) -> Uses:
    """The last use of each id, in order of id."""
    uses = uses[np.lexsort((-uses["used_at"], uses["id"]))]
    return uses[np.unique(uses["id"], return_index=True)[1]]


def write_note(bucket: Bucket, first: bytes, uses: Uses) -> None:
    """For the range that has the place `first`."""
    if len(uses):
        data = uses.tobytes()
        bucket.put(f"{_OF_RANGES}{first.hex()}-{uuid.uuid4().hex}", data + xxh3_64_digest(data))


def notes_of_range(bucket: Bucket, first: bytes, end: bytes | None) -> list[str]:
    names = (item.key for item in bucket.list(_OF_RANGES, _OF_RANGES + first.hex()))
    return list(takewhile(lambda name: end is None or name < _OF_RANGES + end.hex(), names))


def notes_of_any_range(bucket: Bucket) -> list[Listed]:
    return list(takewhile(lambda item: item.key < _OF_RANGES, bucket.list(NOTES)))


def read_note(bucket: Bucket, name: str) -> Uses:
    """A damaged note says nothing. Raises `ObjectMissing`."""
    note, _ = bucket.get(name)
    data = note[:-8]
    is_sound = xxh3_64_digest(data) == note[-8:] and len(data) % USE.itemsize == 0
    uses: Uses = np.frombuffer(data if is_sound else b"", USE)
    return np.compress(np.isfinite(uses["used_at"]), uses)


class PendingUses:
    """This daemon's uses that are in no note yet, by place."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used_at: dict[bytes, float] = {}

    def __bool__(self) -> bool:
        return bool(self._used_at)

    def add(self, places: Iterable[bytes], used_at: float) -> None:
        with self._lock:
            for place in places:
                # In a long outage some uses are forgotten, and those chunks may leave early.
                if place in self._used_at or len(self._used_at) < _MAX_PENDING:
                    self._used_at[place] = max(used_at, self._used_at.get(place, used_at))

    def publish(self, bucket: Bucket, range_of: Callable[[bytes], bytes], most: int) -> None:
        """Write the notes of the `most` ranges that have waited longest."""
        with self._lock:
            pending = self._used_at.copy()
        by_range = defaultdict(list)
        for place in pending:
            by_range[range_of(place)].append(place)
        for first, places in islice(by_range.items(), most):
            write_note(bucket, first, np.array([(id_of(one), pending[one]) for one in places], USE))
            with self._lock:
                for place in places:
                    if (used_at := self._used_at.pop(place)) > pending[place]:
                        self._used_at[place] = used_at
