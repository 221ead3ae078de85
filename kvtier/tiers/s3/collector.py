"""Collects one range of the bucket: lists it, removes what should leave, and counts the rest.

A range has a bounded number of chunks, and splits when it outgrows that. So a collection takes the
same memory in any bucket. The other ranges enter its decision through the ledger, which has their
bytes by time of use. A race with a write or a use, here or in another daemon, costs at most a miss.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

from kvtier.tiers.base import TierError
from kvtier.tiers.bucket import Bucket, BucketError, ObjectMissing
from kvtier.tiers.s3 import objects, uses
from kvtier.tiers.s3.census import Census
from kvtier.tiers.s3.eviction import Mask
from kvtier.tiers.s3.ledger import Claim, Ledger
from kvtier.tiers.s3.ranges import LOWEST

RANGE_CHUNKS = 2**17
_PARTS_PER_RANGE = 512
_DELETED_AT_ONCE = 1000
_READS = 4
# A listing gives whole seconds, and the bucket's clock is known to about one.
_CLOCK_SECONDS = 5.0

T = TypeVar("T")


@dataclass
class Collector:
    bucket: Bucket
    ledger: Ledger
    range_chunks: int
    is_closed: bool = False

    def collect(self, claim: Claim, undeleted: Callable[[], set[bytes]]) -> tuple[Census, Mask]:
        """Gives the chunks that it found, and which of them have left."""
        bucket, first = self.bucket, claim.range.first
        # Notes come first, so that each chunk that they name is older than the listing.
        notes = uses.notes_of_range(bucket, first, claim.end)
        listing = self._while_open(bucket.list(objects.CHUNKS, objects.name(first)[:-1]))
        census = Census(listing, first, claim.end, self.range_chunks)
        unmatched, notes, spent = self._read_notes(claim, census, notes)
        leaving = census.leaving(claim.rules, claim.elsewhere, undeleted())
        self._delete(map(objects.name, census.places(leaving)))

        rows = np.arange(len(census))
        edges = [0, len(census)] if census.rest is None else [0, len(census) // 2, len(census)]
        listed = []
        for low, high in pairwise(edges):
            kept = ~leaving & (low <= rows) & (rows < high)
            listed.append(census.summary(kept, max(1, self.range_chunks // _PARTS_PER_RANGE)))
            listed[-1].first = census.place(low) if low else first
            uses.write_note(bucket, listed[-1].first, census.uses(kept))
        if census.rest is not None:
            uses.write_note(bucket, census.rest, unmatched)
        self.ledger.finish(claim, listed, census.rest)
        self._delete(notes + spent)
        return census, leaving

    def _read_notes(
        self, claim: Claim, census: Census, notes: list[str]
    ) -> tuple[uses.Uses, list[str], list[str]]:
        """Gives the uses that may be for the rest of the range, and the range's notes.

        Last come the notes of 0.1.0 that all ranges have taken in.
        """
        bucket, unmatched, read = self.bucket, np.empty(0, uses.USE), set[str]()
        is_all = claim.range.first == LOWEST and claim.end is None
        spent_at = np.inf if is_all else claim.all_listed_at - _CLOCK_SECONDS
        for _ in range(_READS):
            shared = uses.notes_of_any_range(bucket)
            # A note that is gone was merged into a new one, which the next listing shows.
            with suppress(ObjectMissing):
                for name in self._while_open({*notes, *(item.key for item in shared)} - read):
                    others = census.note(uses.read_note(bucket, name))
                    if census.rest is not None and name in notes:
                        unmatched = uses.latest(np.concatenate([unmatched, others]))
                    read.add(name)
                spent = [item.key for item in shared if item.modified_at < spent_at]
                return unmatched, notes, spent if census.rest is None else []
            notes = uses.notes_of_range(bucket, claim.range.first, claim.end)
        raise BucketError(f"other daemons are collecting {bucket.url}; this one can try later")

    def purge(self, namespace: bytes) -> None:
        """Remove all of a namespace's chunks, whoever is collecting them."""
        names = (item.key for item in self.bucket.list(f"{objects.CHUNKS}{namespace.hex()}/"))
        self._delete(filter(objects.parse_name, names))

    def _delete(self, names: Iterable[str]) -> None:
        left = self._while_open(names)
        while batch := list(islice(left, _DELETED_AT_ONCE)):
            self.bucket.delete(batch)

    def _while_open(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self.is_closed:
                raise TierError("the S3 tier is closed")
            yield item
