"""The ledger's ranges: what they hold, which one to collect next, and how they split. Pure."""

import math
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

import numpy as np

from kvtier.tiers.s3.eviction import LOT, Lots, Rules, leaving
from kvtier.tiers.s3.objects import NAMESPACE_BYTES, PLACE_BYTES
from kvtier.wire.v1.ledger_pb2 import LedgerRecord, RangeRecord, SpanRecord

LOWEST = bytes(PLACE_BYTES)
CLAIM_SECONDS = 30.0
NEARLY_FULL_SHARE = 0.95
_LONGEST_SECONDS = 86400.0
_MAX_BYTES = 2**62


def new_serial() -> int:
    return secrets.randbits(63) + 1


def unlisted() -> LedgerRecord:
    """For a bucket that has no ledger yet, whatever chunks it has."""
    return LedgerRecord(ranges=[RangeRecord(first=LOWEST, serial=new_serial())])


def is_sound(ledger: LedgerRecord, now: float) -> bool:
    """A checksum shows that it is as it was written, and not that its writer was sound."""
    firsts = [one.first for one in ledger.ranges]
    spans = [span for one in ledger.ranges for span in one.spans]
    sizes = [grant.size_bytes for grant in ledger.grants.values()]
    sizes += [size for span in spans for size in (span.listed_bytes, span.added_bytes)]
    times = [grant.expires_at for grant in ledger.grants.values()]
    for one in ledger.ranges:
        times += [one.listed_at, one.claimed_at, now + one.claim_seconds]
    return (
        firsts[:1] == [LOWEST]
        and all(low < high and len(high) == PLACE_BYTES for low, high in pairwise(firsts))
        and all(len(span.namespace) == NAMESPACE_BYTES for span in spans)
        and min(sizes, default=0) >= 0
        and sum(sizes) < _MAX_BYTES
        and all(0 <= at <= now + _LONGEST_SECONDS for at in times)
    )


def index_of(ledger: LedgerRecord, place: bytes) -> int:
    return bisect_right(ledger.ranges, place, key=attrgetter("first")) - 1


def span_of(one: RangeRecord, namespace: bytes) -> SpanRecord:
    found = next((span for span in one.spans if span.namespace == namespace), None)
    return one.spans.add(namespace=namespace) if found is None else found


def stored_bytes(ledger: LedgerRecord) -> int:
    return sum(span.listed_bytes + span.added_bytes for one in ledger.ranges for span in one.spans)


def lots(ranges: Iterable[RangeRecord]) -> Lots:
    """Their bytes by last use. Uses since a listing are unknown, so none looks newer than it is."""
    rows = []
    for owner, one in enumerate(ranges):
        for span in one.spans:
            times = span.used_at or [0]
            edges = [span.listed_bytes * part // len(times) for part in range(len(times) + 1)]
            sizes = [*(high - low for low, high in pairwise(edges)), span.added_bytes]
            rows += [
                (span.namespace, 0, size, used_at, owner)
                for size, used_at in zip(sizes, [*times, one.listed_at], strict=True)
                if size
            ]
    return np.array(rows, LOT)


def is_claimed(one: RangeRecord, daemon: int, now: float) -> bool:
    """By another daemon."""
    return one.claimed_by not in (0, daemon) and now < one.claimed_at + one.claim_seconds


def most_due(
    ledger: LedgerRecord, is_free: Sequence[bool], rules: Rules, excess_bytes: int, now: float
) -> int | None:
    """The index of the free range that most needs a collection, if any does.

    `excess_bytes` must leave soon. What other daemons are collecting counts towards that.
    """
    held, free = lots(ledger.ranges), np.array(is_free)
    listed_at = np.array([one.listed_at for one in ledger.ranges])
    ages = np.abs(now - listed_at)

    def leaving_bytes(rules: Rules) -> np.ndarray:
        gone = held[leaving(held, rules._replace(expired_at=-math.inf))]
        return np.bincount(gone["range"], gone["size_bytes"], len(free))

    for_room, unbounded = leaving_bytes(rules), rules._replace(room_bytes=_MAX_BYTES)
    urgencies = (
        listed_at == 0,
        for_room * (excess_bytes > for_room[~free].sum()),
        leaving_bytes(unbounded._replace(quota_of=None)),
        # A tenant that keeps writing is always over its quota again.
        leaving_bytes(unbounded) * (ages >= rules.period_seconds / 4),
        (1 + ages) * (ages >= rules.period_seconds),
    )
    return next((int(np.argmax(one * free)) for one in urgencies if (one * free).any()), None)


def claim(
    ledger: LedgerRecord, at: int, is_free: Sequence[bool], daemon: int, now: float, most: int
) -> int:
    """Take a range, joined with free neighbours up to `most` chunks. Returns its new index."""
    ranges, low, high = ledger.ranges, at, at + 1

    def may_join(other: int) -> bool:
        if not 0 <= other < len(ranges) or not is_free[other]:
            return False
        joined = [*ranges[low:high], ranges[other]]
        is_listed = all(one.listed_at for one in joined)
        return is_listed and sum(one.listed_chunks for one in joined) <= most

    while may_join(low - 1):
        low -= 1
    while may_join(high):
        high += 1
    one = ranges[low]
    for other in ranges[low + 1 : high]:
        one.listed_at = min(one.listed_at, other.listed_at)
        one.listed_chunks += other.listed_chunks
        for span in other.spans:
            span_of(one, span.namespace).added_bytes += span.listed_bytes + span.added_bytes
    del ranges[low + 1 : high]
    # Or daemons that are all slower than a claim would keep taking it from each other.
    is_overdue = one.claimed_by not in (0, daemon)
    one.claim_seconds = claim_seconds(one.claim_seconds * (1 + is_overdue))
    one.serial, one.claimed_by, one.claimed_at = new_serial(), daemon, now
    return low


def claim_seconds(wanted_seconds: float) -> float:
    return min(max(CLAIM_SECONDS, wanted_seconds), _LONGEST_SECONDS / 24)


def finish(
    ledger: LedgerRecord, claimed: RangeRecord, listed: Sequence[RangeRecord], rest: bytes | None
) -> None:
    """Put the ranges that a listing has found in the place of the one that it had claimed.

    `rest` is where it stopped short. From there on, the old figures stand until the next listing.
    """
    at = index_of(ledger, claimed.first)
    if ledger.ranges[at].serial != claimed.serial:
        return
    parts = LedgerRecord(ranges=listed)
    if rest is not None:
        found = [span for one in listed for span in one.spans]
        unseen = parts.ranges.add(first=rest)
        for span in (span for span in claimed.spans if span.namespace >= rest[:NAMESPACE_BYTES]):
            seen = sum(one.listed_bytes for one in found if one.namespace == span.namespace)
            size_bytes = max(0, span.listed_bytes + span.added_bytes - seen)
            unseen.spans.add(namespace=span.namespace, added_bytes=size_bytes)
    before = {span.namespace: span.added_bytes for span in claimed.spans}
    for span in ledger.ranges[at].spans:
        if (added_bytes := span.added_bytes - before.get(span.namespace, 0)) > 0:
            # The listing may have missed these. Any part that may have them counts them.
            lowest, highest = (span.namespace.ljust(PLACE_BYTES, end) for end in (b"\0", b"\xff"))
            for one in parts.ranges[max(0, index_of(parts, lowest)) : index_of(parts, highest) + 1]:
                span_of(one, span.namespace).added_bytes += added_bytes
    del ledger.ranges[at]
    for one in reversed(parts.ranges):
        one.serial = new_serial()
        ledger.ranges.insert(at, one)
