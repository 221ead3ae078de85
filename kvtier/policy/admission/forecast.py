"""Estimates waits by simulating the scheduler: holders leave, and others arrive as of late.

One run takes every chance at its median. A first estimate also gets runs with random holding times
and arrivals, because a wait is often one of a few distinct times, by who passes the waiter.
"""

import heapq
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle, islice
from typing import NamedTuple

import numpy as np

from kvtier.policy.admission.capacity import Capacity
from kvtier.policy.admission.claim import Claim
from kvtier.policy.admission.scheduler import AGED_TURN, SlotScheduler
from kvtier.policy.admission.service import Floats, ServiceTimes

_STEPS, _FEW_STEPS = 1000, 50
_STEPS_PER_TICK = 8000
_RANDOM_STEPS = 300
"""No further random run starts after so many steps. A long wait averages its own chances out."""
_DRAWS = 15
_FAR = 0.4
"""An estimate that is off by more than this share of a run's wait is simply wrong for that run."""
_GOLDEN = 0.6180339887
_ARRIVAL_SERVICES = 4.0
_LONGEST_SECONDS = 3600.0

_Starts = dict[Claim, float]
_Ends = list[tuple[float, int]]
"""When holders leave, and the tokens that each frees."""


class Estimate(NamedTuple):
    place: int
    """Counted from 1."""
    seconds: float


class _Waiter(NamedTuple):
    order: tuple[int, float, int]
    queued_at: float
    gives_up_at: float
    like: Claim
    is_real: bool


class Forecaster:
    """Simulates only so far, and less far in a flood, since the daemon has other work too.

    `newcomers_until` is when the gate can be expected to stop newcomers.
    """

    def __init__(self, scheduler: SlotScheduler) -> None:
        self._scheduler = scheduler
        self._steps_left = _STEPS_PER_TICK
        self._dice = random.Random(0)

    def tick(self) -> None:
        self._steps_left = _STEPS_PER_TICK

    def of(self, claim: Claim, now: float, newcomers_until: float) -> Estimate:
        scheduler = self._scheduler
        is_thorough = self._steps_left > 0
        steps = _STEPS if is_thorough else _FEW_STEPS
        place = scheduler.queue.index(claim) + 1
        ends = _HolderEnds(scheduler, list(scheduler.holders), now)
        arrivals = _Arrivals(scheduler, now, newcomers_until)
        starts = self._run(claim, ends.typical(), arrivals.typical(), now, steps)
        if is_thorough and claim in starts:
            waits, last = [starts[claim] - now], self._steps_left - _RANDOM_STEPS
            for drawn in ends.drawn():
                if self._steps_left < last:
                    break
                run = self._run(claim, drawn, arrivals.drawn(self._dice), now, steps)
                waits += [run[claim] - now] if claim in run else []
            starts[claim] = now + _likeliest(np.array(waits))
        lane = (
            dict(islice(_simulate_lane(scheduler, now), steps)) if scheduler.is_long(claim) else {}
        )
        if claim in starts or claim in lane or place == 1 or is_thorough:
            return Estimate(place, self._seconds(claim, place, starts, lane, now))
        return Estimate(place, scheduler.queue[place - 2].wait_seconds)

    def _run(
        self, claim: Claim, ends: _Ends, arrivals: Iterator[_Waiter], now: float, steps: int
    ) -> _Starts:
        """Up to the claim's turn."""
        starts, slots = {}, _SimulatedSlots(ends, self._scheduler.capacity, now)
        for other, at in _simulate(self._scheduler, slots, arrivals, steps):
            starts[other] = at
            if other is claim:
                break
        # The last term is the time to set a run up.
        self._steps_left -= len(starts) + 2 * slots.ended + (8 + len(ends) // 8)
        return starts

    def of_all(self, now: float, newcomers_until: float) -> Iterator[tuple[Claim, Estimate]]:
        scheduler = self._scheduler
        ends = _HolderEnds(scheduler, list(scheduler.holders), now).typical()
        slots = _SimulatedSlots(ends, scheduler.capacity, now)
        arrivals = _Arrivals(scheduler, now, newcomers_until).typical()
        starts = dict(_simulate(scheduler, slots, arrivals, 4 * _STEPS))
        lane = dict(_simulate_lane(scheduler, now))
        for place, claim in enumerate(scheduler.queue, start=1):
            yield claim, Estimate(place, self._seconds(claim, place, starts, lane, now))

    def _seconds(
        self, claim: Claim, place: int, starts: _Starts, lane: _Starts, now: float
    ) -> float:
        if not self._scheduler.capacity.slots or not (starts or lane):
            return self._scheduler.rules.window_seconds
        if claim in starts or claim in lane:
            seconds = max(starts.get(claim, now), lane.get(claim, now)) - now
        else:
            # At the pace of those who were simulated.
            simulated = starts or lane
            seconds = (next(reversed(simulated.values())) - now) * max(place / len(simulated), 1)
        return min(seconds, _LONGEST_SECONDS)


def _likeliest(waits: Floats) -> float:
    """The one that is relatively nearest to most of the others. Of equals, the first."""
    errors = np.abs(waits[:, None] - waits) / np.maximum(waits, 1e-9)
    return float(waits[np.minimum(errors, _FAR).sum(axis=1).argmin()])


class _SimulatedSlots:
    """The holders to come, and the time."""

    def __init__(self, ends: Iterable[tuple[float, int]], capacity: Capacity, now: float):
        self.at = now
        self.ended = 0
        self._ends = sorted(ends)
        self._slots, self._state_tokens = capacity.slots, capacity.state_tokens
        self._free_tokens = capacity.tokens - sum(held for _, held in self._ends)

    @property
    def next_end(self) -> float:
        return self._ends[0][0] if self._ends else math.inf

    def fits(self, tokens: int) -> bool:
        holders = len(self._ends) + 1
        return holders <= self._slots and tokens + holders * self._state_tokens <= self._free_tokens

    def start(self, seconds: float, tokens: int) -> None:
        heapq.heappush(self._ends, (self.at + seconds, tokens))
        self._free_tokens -= tokens

    def end_one(self) -> None:
        self.at, held = heapq.heappop(self._ends)
        self._free_tokens += held
        self.ended += 1


def _simulate(
    scheduler: SlotScheduler, slots: _SimulatedSlots, arrivals: Iterator[_Waiter], steps: int
) -> Iterator[tuple[Claim, float]]:
    """Each waiter, with the time at which its turn comes, whether or not it waits that long."""
    now = slots.at
    gone: set[Claim] = set()
    ranked = _front(scheduler.eligible(scheduler.queue, now), gone)
    aged = _front(scheduler.eligible(scheduler.by_age, now), gone)
    coming, come = next(arrivals, None), list[_Waiter]()
    grants = scheduler.grants_since_aged
    for _ in range(steps):
        if (first := ranked()) is None:
            return
        oldest = aged() if grants >= AGED_TURN - 1 else None
        is_aged = (
            oldest is not None and slots.at - oldest.queued_at >= scheduler.rules.ageing_seconds
        )
        if oldest is not None and is_aged:
            first = oldest
        elif come and come[0].order < first.order:
            first = come[0]
        claim, stays = first.like, first.gives_up_at >= slots.at
        if slots.fits(claim.tokens) or (not stays and slots.at > now):
            if first.is_real:
                gone.add(claim)
                yield claim, slots.at
            else:
                heapq.heappop(come)
            if stays:
                slots.start(scheduler.service.of(claim.request), claim.tokens)
                grants = 0 if is_aged else grants + 1
        elif slots.next_end == math.inf:
            return
        else:
            slots.end_one()
            while coming is not None and coming.queued_at < slots.at and len(come) < steps:
                heapq.heappush(come, coming)
                coming = next(arrivals, None)


def _front(claims: Iterator[Claim], gone: set[Claim]) -> Callable[[], _Waiter | None]:
    """Gives the first of the claims that has not gone."""
    first: _Waiter | None = None

    def peek() -> _Waiter | None:
        nonlocal first
        while first is None or first.like in gone:
            if (claim := next(claims, None)) is None:
                return None
            first = _Waiter(claim.order, claim.queued_at, claim.gives_up_at, claim, True)
        return first

    return peek


class _Arrivals:
    """Those to come: like the latest, and at their rate."""

    def __init__(self, scheduler: SlotScheduler, now: float, newcomers_until: float) -> None:
        span = _ARRIVAL_SERVICES * scheduler.service.mean_seconds
        if len(scheduler.arrivals) == scheduler.arrivals.maxlen:
            span = min(span, max(now - scheduler.arrivals[0][0], 1e-3))
        self._recent = [claim for at, claim in scheduler.arrivals if now - span <= at < now]
        self._gap = span / max(len(self._recent), 1)
        self._now = now
        self._newcomers_until = newcomers_until
        self._has_returning = any(claim.request.is_returning for claim in self._recent)

    def typical(self) -> Iterator[_Waiter]:
        """Evenly spaced. The first comes after the median of an exponential gap."""
        return self._waiters(zip(count(math.log(2)), cycle(self._recent)))

    def drawn(self, dice: random.Random) -> Iterator[_Waiter]:
        def poisson() -> Iterator[tuple[float, Claim]]:
            gaps = 0.0
            while self._recent:
                yield (gaps := gaps + dice.expovariate(1)), dice.choice(self._recent)

        return self._waiters(poisson())

    def _waiters(self, arrivals: Iterable[tuple[float, Claim]]) -> Iterator[_Waiter]:
        for number, (gaps, like) in enumerate(arrivals):
            at = self._now + gaps * self._gap
            if like.request.is_returning or at < self._newcomers_until:
                band, ranked_at, _ = like.order
                order = band, at + ranked_at - like.arrived_at, -number - 1
                yield _Waiter(order, at, at + like.gives_up_at - like.queued_at, like, False)
            elif not self._has_returning:
                return


def _simulate_lane(scheduler: SlotScheduler, now: float) -> Iterator[tuple[Claim, float]]:
    """As if the long contexts were alone, in their share of the memory."""
    if waiters := list(filter(scheduler.is_long, scheduler.queue)):
        holders = list(filter(scheduler.is_long, scheduler.holders))
        ends = _HolderEnds(scheduler, holders, now).typical()
        slots = _SimulatedSlots(ends, Capacity(tokens=scheduler.lane_tokens(now)), now)
        for claim in waiters:
            while not slots.fits(claim.tokens) and slots.next_end < math.inf:
                slots.end_one()
            yield claim, slots.at
            slots.start(scheduler.service.of(claim.request), claim.tokens)


class _HolderEnds:
    """Several draws of when the holders leave."""

    def __init__(self, scheduler: SlotScheduler, holders: Sequence[Claim], now: float) -> None:
        self._tokens = np.array([claim.tokens for claim in holders], np.int64)
        served = np.array([claim.served_seconds + now - claim.granted_at for claim in holders])
        evenly = (np.arange(_DRAWS)[:, None] + 0.5) / _DRAWS
        quantiles = (evenly + _GOLDEN * np.arange(len(holders)) ** 2) % 1
        expected = scheduler.service.expected([claim.request for claim in holders])
        left = _left(scheduler.service, expected, served, quantiles)
        grown = [at for at, claim in enumerate(holders) if claim.grown_tokens]
        if grown and (service := scheduler.grown_service).is_learned:
            expected = service.expected([holders[at].as_grown for at in grown])
            left[:, grown] = _left(service, expected, served[grown], quantiles[:, grown])
        self._ends = now + left

    def typical(self) -> _Ends:
        """Of many holders with uncertain times, the first leaves well before any one is expected
        to. So each is given the median time of its place in the order."""
        times = np.sort(np.sort(self._ends, axis=1), axis=0)[_DRAWS // 2]
        tokens = self._tokens[np.argsort(self._ends.mean(axis=0))]
        return list(zip(times.tolist(), tokens.tolist(), strict=True))

    def drawn(self) -> Iterator[_Ends]:
        tokens = self._tokens.tolist()
        return (list(zip(times.tolist(), tokens, strict=True)) for times in self._ends)


def _left(service: ServiceTimes, expected: Floats, served: Floats, quantiles: Floats) -> Floats:
    """The seconds that are left at these quantiles, for holders that have lasted so far."""
    ratios = service.ratios
    outlived = np.searchsorted(ratios, served / expected)
    drawn = (outlived + quantiles * (len(ratios) - outlived)).astype(int)
    # One that has outlived every earlier holder gets as long again as it is overdue.
    left: Floats = np.abs(ratios[np.minimum(drawn, len(ratios) - 1)] * expected - served)
    return left
