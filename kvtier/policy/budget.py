"""A drive's write budget, which goes to the writes that gain most."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

DAY_SECONDS = 86400.0
DRIVE_WRITES_PER_DAY = 3
"""The default budget, in sizes of the whole drive."""
BURST_SECONDS = DAY_SECONDS / DRIVE_WRITES_PER_DAY
"""By default a burst is one whole drive, so an empty tier always fills at full speed."""

_SAMPLE = 1024
_OFFERS_PER_REVIEW = 32
# However low the budget is, this much of its rate is spent. The rest builds it up again.
_STEADY_SHARE = 0.8

_Rank = tuple[float, float]
_NO_THRESHOLD = (-math.inf, 0.0)


@dataclass(slots=True)
class _Candidate:
    tenant: str
    rank: _Rank
    at: float
    size_bytes: int = 0


class WriteBudget:
    """A token bucket. Once it is below half, the emptier it is, the better a write must be.

    Each tenant has its own threshold, so one's flood or high priorities cost the others nothing
    within an equal share.
    """

    def __init__(self, bytes_per_day: float, burst_seconds: float = BURST_SECONDS) -> None:
        self.bytes_per_day = bytes_per_day
        self._bytes_per_second = bytes_per_day / DAY_SECONDS
        self.burst_bytes = self._bytes_per_second * burst_seconds
        self._spent_bytes = 0.0
        self._at = math.inf
        self._offers: deque[_Candidate] = deque(maxlen=_SAMPLE)
        self._thresholds: dict[str, _Rank] = {}
        self._unreviewed = 0
        self._reviewed_at = -math.inf

    def left_bytes(self, now: float) -> float:
        """Below zero after writes that were not asked about. A clock that goes back earns none."""
        if now > self._at:
            earned_bytes = (now - self._at) * self._bytes_per_second
            self._spent_bytes = max(self._spent_bytes - earned_bytes, 0.0)
        self._at = now
        return self.burst_bytes - self._spent_bytes

    def is_short(self, now: float) -> bool:
        return self.left_bytes(now) <= self.burst_bytes / 2

    def spend(self, size_bytes: float, now: float) -> None:
        self.left_bytes(now)
        self._spent_bytes += size_bytes

    def offer(self, tenant: str, gain: float, used_at: float, size_bytes: int, now: float) -> bool:
        """Note a write that is on offer while the budget is short. Says whether it may go.

        `gain` is in seconds saved per byte.
        """
        offers, rank = self._offers, _rank(gain, used_at)
        if not offers or (offers[-1].tenant, offers[-1].rank) != (tenant, rank):
            offers.append(_Candidate(tenant, rank, now))
            self._unreviewed += 1
        offers[-1].size_bytes += size_bytes
        is_due = self._unreviewed > min(len(offers) // 16, _OFFERS_PER_REVIEW)
        if is_due or abs(now - self._reviewed_at) > 1.0:
            self._review(now)
        return rank >= self._thresholds.get(tenant, _NO_THRESHOLD)

    def offer_more(self, size_bytes: int) -> None:
        """The last offer goes on for this much. It is not asked about, as its head was declined."""
        if self._offers:
            self._offers[-1].size_bytes += size_bytes

    def would_pass(self, tenant: str, gain: float, used_at: float, now: float) -> bool:
        is_good = _rank(gain, used_at) >= self._thresholds.get(tenant, _NO_THRESHOLD)
        return not self.is_short(now) or (is_good and self.left_bytes(now) > 0)

    def _review(self, now: float) -> None:
        """Set the thresholds at which the recent offers would have taken what can be afforded."""
        self._unreviewed, self._reviewed_at = 0, now
        by_tenant: defaultdict[str, list[_Candidate]] = defaultdict(list)
        for offer in self._offers:
            by_tenant[offer.tenant].append(offer)
        asked = {tenant: sum(it.size_bytes for it in its) for tenant, its in by_tenant.items()}
        afforded_bytes = max(
            sum(asked.values()) * 2 * self.left_bytes(now) / max(self.burst_bytes, 1),
            _STEADY_SHARE * self._bytes_per_second * (now - self._offers[0].at),
        )
        share_bytes = _fair_share(asked.values(), afforded_bytes)
        self._thresholds = {
            tenant: _threshold(its, share_bytes)
            for tenant, its in by_tenant.items()
            if asked[tenant] > share_bytes
        }


def _rank(gain: float, used_at: float) -> _Rank:
    """Equal gains go by lot, which is the same for all the chunks of one use."""
    return gain, used_at * 1618.033988749895 % 1


def _fair_share(asked_bytes: Iterable[int], afforded_bytes: float) -> float:
    """The most that anyone gets. What the modest leave goes to the others."""
    ordered = sorted(asked_bytes)
    for served, size_bytes in enumerate(ordered):
        if size_bytes > (share_bytes := afforded_bytes / (len(ordered) - served)):
            return share_bytes
        afforded_bytes -= size_bytes
    return math.inf


def _threshold(offers: list[_Candidate], share_bytes: float) -> _Rank:
    for offer in sorted(offers, key=lambda offer: offer.rank, reverse=True):
        share_bytes -= offer.size_bytes
        if share_bytes < 0:
            break
    return offer.rank
