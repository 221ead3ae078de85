"""The default policy. The chunk that saves the fewest seconds per byte-second held leaves first."""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from kvtier.core.snapshots import is_snapshot_key
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.ages import EDGES
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.learned.cohort import MARKS, SHARED_FORKS, Cohort
from kvtier.policy.eviction.learned.features import EXPECTED, PASSED
from kvtier.policy.eviction.learned.hazard import ReuseForecast
from kvtier.policy.eviction.learned.leaves import Leaves
from kvtier.policy.eviction.learned.reuse import Reuse, is_passed
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import Chunk, TierState

_MONTH_SECONDS = 30 * 86400.0
# A tier whose writes wait this long is half way to being the bottleneck.
_BUSY_BACKLOG_SECONDS = 5.0
# The chunks of one cohort are asked about one after another, and share an answer for this long.
_ANSWER_SECONDS = 0.05
_MAX_RATES = 1024
_MIN_SHARE = 0.01
# So few cohorts are scored sooner one by one than together.
_FEW = 2
# Until it has seen so many requests, the policy turns no save away from host memory.
_TRUSTED_REQUESTS = 500


class _Valuation(NamedTuple):
    about: tuple[object, ...]
    at: float
    worth: float
    gain: float
    """The seconds per byte that it should save before it is pushed out, less S3's charges."""


class LearnedPolicy:
    def __init__(self, tiers: Sequence[TierState], costs: Costs, settings: PolicySettings) -> None:
        self.reuse = Reuse()
        self._tiers = tiers
        self._costs = costs
        self._settings = settings
        self._leaves = {tier: Leaves(tier, self.worths, self._worths_again) for tier in tiers}
        self._valuations: dict[TierState, _Valuation] = {}
        self._rates: dict[Cohort, float] = {}
        """Hits per second held, as worked out since a tier's leaves were last sampled."""
        self._rated: tuple[Cohort | None, float, float] = None, 0.0, 0.0
        self._seen: tuple[Cohort, float, ReuseForecast] | None = None
        """The latest rate and forecast, with their cohort and time. Each tier asks for them."""
        self._last_won: tuple[object, ...] = ()
        """A chain's chunks outbid a victim's one after another, all on the same terms."""
        self._priced = -1, 0.0
        """The state of the costs, and the time, for which the next two hold."""
        self._speeds: dict[int, tuple[float, list[tuple[int, float]]]] = {}
        self._curves: dict[bytes, tuple[float, float, bool]] = {}
        """By namespace: the seconds per byte at 0, their slope, and whether its model has state."""
        self._now = 0.0
        self._chunks = 0

    def used(self, chain: Sequence[Chunk], use: Use) -> None:
        if chain:
            self._now = use.now
            self._chunks = max(tier.chunks for tier in self._tiers)
            self.reuse.used(chain, use)
            for leaves in self._leaves.values():
                leaves.used(chain[-1])

    def prioritise(self, chain: Sequence[Chunk], session: bytes, priority: float) -> None:
        """Give chunks that an earlier run left their session's priority."""
        for cohort in map(self.reuse.adopt, chain):
            if cohort.priority_session is None or cohort.priority < priority:
                cohort.priority, cohort.priority_session = (
                    priority,
                    session if priority > 1 else None,
                )

    def added(self, run: Sequence[Chunk], tier: TierState) -> None:
        if run[0].state is None or run[-1].state is None:
            for chunk in run:
                self.reuse.adopt(chunk)
        self._leaves[tier].added(run[0], run[-1])

    def recovered(self, chunks: Sequence[Chunk], tier: TierState) -> None:
        self.reuse.adopt_all(chunks)
        bit = tier.bit
        self._leaves[tier].extend([chunk for chunk in chunks if not chunk.continued & bit])

    def leaves(self, tier: TierState) -> Sequence[Chunk]:
        return self._leaves[tier].chunks

    def removed(self, run: Sequence[Chunk], tier: TierState) -> None:
        self._leaves[tier].removed(run[0], run[-1])

    def erasing(self, run: Sequence[Chunk]) -> None:
        """They leave no ghosts, since they will not return. A short one is still counted."""
        for chunk in run:
            if (cohort := chunk.state) is not None and chunk.info.start < cohort.end:
                chunk.state = None
                if cohort.features[0] == PASSED:
                    self.reuse.sample.lose(cohort.ticket, self._now)

    def forgotten(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if (cohort := chunk.state) is None:
                continue
            info = chunk.info
            if (start := info.start) >= cohort.end:
                self.reuse.short_forgotten(chunk)
            elif (cohort.end - start) // info.tokens - 1 in MARKS or start == cohort.start:
                self.reuse.ghosts.remember(info.key, cohort, self._chunks, self._now)

    def victim(
        self, tier: TierState, now: float, may_leave: Callable[[Chunk], bool]
    ) -> Chunk | None:
        return self._leaves[tier].worst(now, may_leave)

    def displaces(self, chunk: Chunk, victim: Chunk, tier: TierState, now: float) -> bool:
        if chunk.state is victim.state is not None and not is_snapshot_key(chunk.info.key):
            return chunk.info.start < victim.info.start
        if tier.name == "host" and self.reuse.requests < _TRUSTED_REQUESTS:
            return not _descends(chunk, victim)
        theirs = self._leaves[tier].known_worth(victim)
        case = chunk.state, chunk.info.tokens, chunk.tiers, tier, theirs, now
        if case == self._last_won and victim.used_at < chunk.used_at:
            return True
        if theirs is None:
            theirs = self.worths([victim], tier, now)[0]
        if self._value(chunk, tier, now).worth <= theirs:
            return False
        # An ancestor was used whenever the chunk was, unless an earlier run left their times.
        if victim.used_at < chunk.used_at and chunk.state.ticket:
            self._last_won = case if case[4] is not None else ()
            return True
        return not _descends(chunk, victim)

    def wants(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        size_bytes = chunk.info.size_bytes
        is_full = tier.used_bytes + size_bytes > tier.capacity_bytes
        is_guess = self._costs.prefill(chunk.info.namespace).is_guess
        if tier.name == "s3":
            if is_guess and not is_full:
                return True
        elif tier.name != "disk" or not is_full:
            return True
        valuation = self._value(chunk, tier, now)
        # Within a cohort worths are equal, and `displaces` goes by the prefix rule.
        leaves = self._leaves[tier]
        if (
            is_full
            and valuation.worth < leaves.threshold
            and leaves.threshold_cohort is not chunk.state
        ):
            return False
        if is_guess:
            return True
        # A write costs nothing on an idle tier. On a busy one, it takes its time from others.
        backlog = self._costs.backlog_seconds(tier.name)
        busy = backlog / (backlog + _BUSY_BACKLOG_SECONDS)
        return valuation.gain > busy / self._costs.link(tier.name, "write").bytes_per_second

    def gain(self, chunk: Chunk, tier: TierState, now: float) -> float:
        return self._value(chunk, tier, now).gain

    def idle_seconds(self, chunk: Chunk) -> float:
        """How long after its last use the chunk should leave a scarce tier."""
        low, high = self._settings.min_idle_seconds, self._settings.max_idle_seconds
        cohort = self.reuse.adopt(chunk)
        if cohort.gap_stats is not None and not cohort.features[1 + EXPECTED]:
            seconds = 1.5 * math.exp(min(cohort.gap_stats.real + 2 * cohort.gap_stats.imag, 50))
        else:
            # Wait for four in five of the returns that would come within the upper bound.
            chance = self.forecast([chunk], cohort.at).chance[0]
            within = np.interp(high, EDGES[1:], chance)
            seconds = float(np.interp(0.8 * within, chance, EDGES[1:]))
        return min(max(seconds, low), high)

    def forecast(self, chunks: Sequence[Chunk], now: float) -> ReuseForecast:
        cohorts = [chunk.state or self.reuse.adopt(chunk) for chunk in chunks]
        return self.reuse.hazard.forecast(
            b"".join([cohort.features for cohort in cohorts]),
            np.array([now - cohort.at for cohort in cohorts]),
        )

    def worths(self, chunks: Sequence[Chunk], tier: TierState, now: float) -> list[float]:
        """Expected seconds saved per byte-second, if each is held for as long as is best."""
        self._rates = {}
        return self._worths_again(chunks, tier, now)

    def _worths_again(self, chunks: Sequence[Chunk], tier: TierState, now: float) -> list[float]:
        rates = self._rates
        cohorts = [chunk.state or self.reuse.adopt(chunk) for chunk in chunks]
        new = [cohort for cohort in cohorts if cohort not in rates]
        hazard = self.reuse.hazard
        if len(new) > _FEW:
            features = b"".join([cohort.features for cohort in new])
            best = hazard.best_rates(features, now - np.array([cohort.at for cohort in new]))
            rates.update(zip(new, best.tolist(), strict=True))
        else:
            for cohort in new:
                rates[cohort] = hazard.best_rate(cohort.features, now - cohort.at)
        return list(map(mul, map(rates.__getitem__, cohorts), self._savings(chunks, tier, now)))

    def threshold(self, tier: TierState) -> float:
        """The worth at which chunks have lately had to leave the tier."""
        return self._leaves[tier].threshold

    def _savings(self, chunks: Sequence[Chunk], tier: TierState, now: float) -> list[float]:
        """The weighted seconds per byte that a hit on the tier saves over the next best source.

        A restore can load and compute at once, so their speeds add up.
        """
        costs = self._costs
        if self._priced != (costs.changes, now):
            self._priced, self._curves = (costs.changes, now), {}
            speeds = [(it.bit, self._speed(it)) for it in self._tiers]
            self._speeds = {bit: (here, speeds[at + 1 :]) for at, (bit, here) in enumerate(speeds)}
        curves = self._curves
        here, slower = self._speeds[tier.bit]
        savings = []
        for chunk in chunks:
            cohort: Cohort = chunk.state
            info = chunk.info
            if (curve := curves.get(info.namespace)) is None:
                first = costs.recompute_seconds_per_byte(info.namespace, 0, now)
                slope = costs.recompute_seconds_per_byte(info.namespace, 1, now) - first
                curve = curves[info.namespace] = first, slope, costs.has_state(info.namespace)
            if not curve[2]:
                compute = 1 / (curve[0] + curve[1] * cohort.end)
                share = self.reuse.short_share if info.start >= cohort.end else 1.0
            else:
                end, is_snapshot = info.start + info.tokens, is_snapshot_key(info.key)
                end = end if is_snapshot else max(end, cohort.end)
                compute = 1 / costs.recompute_seconds_per_byte(info.namespace, end, now)
                share = self.snapshot_share(chunk) if is_snapshot else 1.0
            below = 0.0
            for bit, speed in slower:
                if chunk.tiers & bit:
                    below = min(speed, 0.9 * here)
                    break
            saving = (1 / (compute + below) - 1 / (compute + here)) * cohort.priority
            savings.append(saving * share)
        return savings

    def snapshot_share(self, snapshot: Chunk) -> float:
        """The chance that it is the one that is loaded, if its conversation returns."""
        older = min(max(self.reuse.older_snapshot_share, _MIN_SHARE), 1 - _MIN_SHARE)
        is_own = snapshot.state.forks < SHARED_FORKS
        return (older if is_passed(snapshot) else 1 - older) if is_own else 1.0

    def _speed(self, tier: TierState) -> float:
        """In bytes per second, of a restore that would take a second with no queue."""
        costs = self._costs
        return costs.link(tier.name).bytes_per_second / (1 + costs.queue_seconds(tier.name))

    def _value(self, chunk: Chunk, tier: TierState, now: float) -> _Valuation:
        about = chunk.state or self.reuse.adopt(chunk), chunk.info.tokens, chunk.tiers // tier.bit
        known = self._valuations.get(tier)
        if known and known.about == about and 0 <= now - known.at < _ANSWER_SECONDS:
            return known
        is_backing = tier.name in ("disk", "s3")
        if is_backing and tier.used_bytes + chunk.info.size_bytes > tier.capacity_bytes:
            # A threshold that refuses every write would otherwise never be looked at again.
            self._leaves[tier].worst(now, lambda leaf: leaf is not chunk.parent)
        cohort, saving = chunk.state, self._savings([chunk], tier, now)[0]
        if len(self._rates) > _MAX_RATES:
            self._rates = {}
        if self._rated[:2] != (cohort, now):
            self._rated = cohort, now, self.reuse.hazard.best_rate(cohort.features, now - cohort.at)
        self._rates[cohort] = self._rated[2]
        worth = self._rated[2] * saving
        gain = 0.0
        if is_backing:
            if self._seen is None or self._seen[:2] != (cohort, now):
                self._seen = cohort, now, self.forecast([chunk], now)
            gain = self._gain(chunk, tier, self._seen[2], saving)
        known = self._valuations[tier] = _Valuation(about, now, worth, gain)
        return known

    def _gain(self, chunk: Chunk, tier: TierState, forecast: ReuseForecast, saving: float) -> float:
        chance, held_seconds = forecast.chance[0], forecast.held_seconds[0]
        size_bytes, settings = chunk.info.size_bytes, self._settings
        is_full = tier.used_bytes + size_bytes > tier.capacity_bytes
        rent = self._leaves[tier].threshold if is_full else 0.0
        if tier.name != "s3":
            return float(chance[(chance * saving - rent * held_seconds).argmax()]) * saving
        per_dollar = 3600 / settings.dollars_per_hour
        rent += per_dollar * settings.s3_dollars_per_gb_month / 1e9 / _MONTH_SECONDS
        saving -= per_dollar * settings.s3_dollars_per_get / size_bytes
        best = float((chance * saving - rent * held_seconds).max())
        return best - per_dollar * settings.s3_dollars_per_put / size_bytes


def _descends(chunk: Chunk, other: Chunk) -> bool:
    above: Chunk | None = chunk
    while above is not None and above.info.start > other.info.start:
        above = above.parent
    return above is other
