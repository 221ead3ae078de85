"""One daemon's part in the ledger, through which all daemons share the bucket's quota.

The ledger is one object, and every write of it is conditional. A daemon uploads only into room
that it has been granted there, and reports its uploads when it asks for more. So the bucket never
holds more than the ranges and the grants add up to, and that is kept within the quota. Whatever is
in doubt is counted twice, until the next listing of its range.

Grants last the longer the more daemons have one, so that all of them together renew about one a
second. A dead daemon's grant stays until every range has been listed without it.
"""

import contextlib
import logging
import random
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvtier.tiers.base import TierError, TierFull
from kvtier.tiers.bucket import Bucket, BucketError, PreconditionFailed, sealed
from kvtier.tiers.s3 import ranges
from kvtier.tiers.s3.eviction import Lots, Rules
from kvtier.tiers.s3.objects import NAMESPACE_BYTES, ROOT
from kvtier.wire.v1.ledger_pb2 import GrantRecord, LedgerRecord, RangeRecord

log = logging.getLogger(__name__)

LEDGER = ROOT + "ledger"
_COLLECTED_SHARE = 0.9
"""A collection frees the rest of the quota, for the writes until the next one."""
_GRANTED_SHARE = 0.05
_GRANT_SECONDS, _SECONDS_PER_GRANT = 240.0, 2.0
_MAX_REMEMBERED = 2**16
_ROUNDS = 12

_Change = Callable[[LedgerRecord, float], int | None]
"""Is given the ledger and the bucket's time. Gives the room to keep, or None to write nothing."""


class Claim(NamedTuple):
    range: RangeRecord
    end: bytes | None
    rules: Rules
    """With the room that the ledger leaves."""
    elsewhere: Lots
    """What the other ranges hold."""
    all_listed_at: float
    """Since when every range has been listed."""


class Ledger:
    """Calls block, and take turns. The properties do neither."""

    def __init__(self, bucket: Bucket, quota_bytes: int) -> None:
        self.record = ranges.unlisted()
        """As it was last seen. It is replaced, and never changed."""
        self.is_awaiting_others = False
        """Whether a write was refused, and other daemons are making room."""
        self._bucket = bucket
        self._quota_bytes = quota_bytes
        self._id = ranges.new_serial()
        self._turn = threading.Lock()
        self._stored_bytes = 0
        # This daemon's grant covers these three.
        self._room_bytes = self._writing_bytes = self._written_bytes = 0
        self._renew_at = self._release_at = 0.0
        self._refused_bytes = 0
        self._written: dict[bytes, int] = {}
        self._reported: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        """By place, the size of a chunk and the serial of the range that counts it."""
        self._deleted: dict[bytes, tuple[int, int]] = {}
        self._deleted_bytes = 0

    @property
    def used_bytes(self) -> int:
        return max(0, self._stored_bytes + self._written_bytes - self._deleted_bytes)

    @property
    def wants_collection(self) -> bool:
        is_nearly_full = self.used_bytes > self._quota_bytes * ranges.NEARLY_FULL_SHARE
        return is_nearly_full or self._refused_bytes > 0

    def range_of(self, place: bytes) -> bytes:
        record = self.record
        return record.ranges[ranges.index_of(record, place)].first

    @contextlib.contextmanager
    def writing(self, place: bytes, size_bytes: int) -> Iterator[None]:
        """Around the upload of a chunk. Raises `TierFull` if the quota has no room for it."""
        with self._turn:
            if size_bytes > self._room_bytes or time.monotonic() > self._renew_at:
                self._update(lambda record, _: self._grant(record, size_bytes))
            if size_bytes > self._room_bytes:
                if size_bytes <= self._quota_bytes:
                    self._refused_bytes = max(self._refused_bytes, size_bytes)
                raise TierFull(f"{self._bucket.url} has reached its quota")
            self._room_bytes -= size_bytes
            self._writing_bytes += size_bytes
        is_written = False
        try:
            yield
            is_written = True
        finally:
            with self._turn:
                self._writing_bytes -= size_bytes
                if is_written:
                    self._uncount(place)
                    self._written[place] = size_bytes
                    self._written_bytes += size_bytes
                else:
                    self._room_bytes += size_bytes

    def deleted(self, places: Iterable[bytes]) -> None:
        with self._turn:
            for place in places:
                self._uncount(place)

    def _uncount(self, place: bytes) -> None:
        """Only what this daemon has added is taken off, and only if no listing has come between."""
        size_bytes = self._written.pop(place, 0)
        self._written_bytes -= size_bytes
        self._room_bytes += size_bytes
        if counted := self._reported.pop(place, None):
            self._deleted[place] = counted
            self._deleted_bytes += counted[0]

    def _free_bytes(self, record: LedgerRecord) -> int:
        granted_bytes = sum(grant.size_bytes for grant in record.grants.values())
        taken_bytes = ranges.stored_bytes(record) + granted_bytes + self._writing_bytes
        return self._quota_bytes - taken_bytes

    def _grant(self, record: LedgerRecord, needed_bytes: int) -> int | None:
        free_bytes = self._free_bytes(record)
        if free_bytes < needed_bytes:
            self._room_bytes = 0
            return None
        share_bytes = int(self._quota_bytes * _GRANTED_SHARE) // (len(record.grants) + 1)
        return max(needed_bytes, min(share_bytes, free_bytes // 2))

    def refresh(self) -> None:
        with self._turn:
            self._update(lambda *_: None)

    def claim(self, rules: Rules, joined_chunks: int, listed_since: float) -> Claim | None:
        """The range that is most due, if any is, but none that was listed since that time."""
        found = None

        def change(record: LedgerRecord, now: float) -> int | None:
            nonlocal found
            found = None
            is_claimed = [ranges.is_claimed(one, self._id, now) for one in record.ranges]
            is_free = [
                not is_taken and not listed_since <= one.listed_at <= now
                for one, is_taken in zip(record.ranges, is_claimed, strict=True)
            ]
            room_bytes, excess_bytes = self._room(record)
            self.is_awaiting_others = self._refused_bytes > 0 and any(is_claimed)
            wanted = rules._replace(room_bytes=room_bytes)
            if (at := ranges.most_due(record, is_free, wanted, excess_bytes, now)) is None:
                is_holding = self._id in self.record.grants or self._written or self._deleted
                return 0 if is_holding and time.monotonic() > self._release_at else None
            at = ranges.claim(record, at, is_free, self._id, now, joined_chunks)
            before, (one, *after) = record.ranges[:at], record.ranges[at:]
            listed_at = min((other.listed_at for other in (*before, *after)), default=now)
            end = after[0].first if after else None
            found = Claim(one, end, wanted, ranges.lots([*before, *after]), listed_at)
            return 0

        with self._turn:
            self._update(change)
            if not self.is_awaiting_others and found is None:
                self._refused_bytes = 0
        return found

    def _room(self, record: LedgerRecord) -> tuple[int, int]:
        """How much a collection may leave, and how much has to go before long."""
        quota_bytes, stored_bytes = self._quota_bytes, ranges.stored_bytes(record)
        room_bytes = int(quota_bytes * _COLLECTED_SHARE)
        excess_bytes = stored_bytes - int(quota_bytes * ranges.NEARLY_FULL_SHARE)
        if (lacking_bytes := self._refused_bytes - self._free_bytes(record)) <= 0:
            self._refused_bytes = 0
        if self._refused_bytes:
            # Grants from under a larger quota must not empty the bucket.
            least_bytes = min(quota_bytes // 2, quota_bytes - self._refused_bytes)
            room_bytes = min(room_bytes, max(least_bytes, stored_bytes - lacking_bytes))
            excess_bytes = max(excess_bytes, lacking_bytes)
        return room_bytes, excess_bytes

    def finish(self, claim: Claim, listed: Sequence[RangeRecord], rest: bytes | None) -> None:
        def change(record: LedgerRecord, now: float) -> int:
            for one in listed:
                one.listed_at = claim.range.claimed_at
                one.claim_seconds = ranges.claim_seconds(4 * (now - one.listed_at))
            ranges.finish(record, claim.range, listed, rest)
            self._room(record)
            return 0

        with self._turn:
            self._update(change)

    def close(self) -> None:
        """Report the last uploads, and give up the grant and any claim."""

        def change(record: LedgerRecord, _: float) -> int:
            for one in (one for one in record.ranges if one.claimed_by == self._id):
                one.claimed_by = 0
            return 0

        with self._turn:
            is_claiming = any(one.claimed_by == self._id for one in self.record.ranges)
            if is_claiming or self._id in self.record.grants:
                self._update(change)

    def _update(self, change: _Change) -> None:
        """`change` sees this daemon's uploads among the ranges, and only the others' grants."""
        deleted = self._deleted
        for attempt in range(_ROUNDS):
            began_at = time.monotonic()
            found, etag = self._read()
            record, now = LedgerRecord(), self._bucket.clock.now()
            record.CopyFrom(found)
            reported = self._report(record, deleted)
            if (room_bytes := change(record, now)) is None:
                return self._see(found)
            seconds = max(_GRANT_SECONDS, _SECONDS_PER_GRANT * len(record.grants))
            if size_bytes := room_bytes + self._writing_bytes:
                grant = GrantRecord(size_bytes=size_bytes, expires_at=now + seconds)
                record.grants[self._id].CopyFrom(grant)
            # A write that fails may still have happened, and nothing may be taken off twice.
            deleted = self._deleted = {}
            self._room_bytes = self._deleted_bytes = 0
            try:
                sealed.replace(self._bucket, LEDGER, record, etag)
            except PreconditionFailed:
                time.sleep(random.uniform(0, (time.monotonic() - began_at) * (1 + attempt)))
                continue
            self._room_bytes, self._written, self._written_bytes = room_bytes, {}, 0
            self._renew_at, self._release_at = began_at + seconds / 2, began_at + 0.6 * seconds
            self._reported.update(reported)
            while len(self._reported) > _MAX_REMEMBERED:
                self._reported.popitem(last=False)
            return self._see(record)
        raise BucketError(f"other daemons keep writing {self._bucket.url}{LEDGER}")

    def _see(self, record: LedgerRecord) -> None:
        self.record, self._stored_bytes = record, ranges.stored_bytes(record)

    def _read(self) -> tuple[LedgerRecord, str]:
        """Listings give back all that a lost ledger knew."""
        try:
            record, etag = sealed.read(self._bucket, LEDGER, LedgerRecord)
        except sealed.DamagedObject as error:
            record, etag = LedgerRecord(), error.etag
        except sealed.TooNew as error:
            raise TierError(str(error)) from None
        if record is not None and not ranges.is_sound(record, self._bucket.clock.now()):
            log.warning("%s%s is damaged; counting the bucket's KV anew", self._bucket.url, LEDGER)
            record = None
        return record or ranges.unlisted(), etag

    def _report(
        self, record: LedgerRecord, deleted: dict[bytes, tuple[int, int]]
    ) -> dict[bytes, tuple[int, int]]:
        """Move what this daemon has uploaded from its grant to the ranges."""
        added, reported = Counter[tuple[int, bytes]](), {}
        for place, size_bytes in self._written.items():
            added[at := ranges.index_of(record, place), place[:NAMESPACE_BYTES]] += size_bytes
            reported[place] = size_bytes, record.ranges[at].serial
        for place, (size_bytes, serial) in deleted.items():
            if record.ranges[at := ranges.index_of(record, place)].serial == serial:
                added[at, place[:NAMESPACE_BYTES]] -= size_bytes
        for (at, namespace), size_bytes in added.items():
            span = ranges.span_of(record.ranges[at], namespace)
            span.added_bytes = max(0, span.added_bytes + size_bytes)
        listed_at = min(one.listed_at for one in record.ranges)
        for daemon, grant in list(record.grants.items()):
            if daemon == self._id or grant.expires_at < listed_at:
                del record.grants[daemon]
        return reported
