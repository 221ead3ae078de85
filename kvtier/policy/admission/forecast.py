"""Estimates waits by simulating the scheduler: holders leave, and others arrive as of late."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle, islice
from typing import NamedTuple

import numpy as np

from kvtier.policy.admission.capacity import Capacity
from kvtier.policy.admission.claim import Claim
from kvtier.policy.admission.scheduler import AGED_TURN, SlotScheduler

_STEPS, _FEW_STEPS = 1000, 50
_THOROUGH_PER_TICK = 8
_DRAWS = 15
_GOLDEN = 0.6180339887
_ARRIVAL_SERVICES = 4.0
_LONGEST_SECONDS = 3600.0

_Starts = dict[Claim, float]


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
        self._thorough_left = _THOROUGH_PER_TICK

    def tick(self) -> None:
        self._thorough_left = _THOROUGH_PER_TICK

    def of(self, claim: Claim, now: float, newcomers_until: float) -> Estimate:
        scheduler = self._scheduler
        self._thorough_left -= 1
        steps = _STEPS if self._thorough_left >= 0 else _FEW_STEPS
        place = scheduler.queue.index(claim) + 1
        starts = {}
        for other, at in _simulate(scheduler, now, newcomers_until, steps):
            starts[other] = at
            if other is claim:
                break
        lane = (
            dict(islice(_simulate_lane(scheduler, now), steps)) if scheduler.is_long(claim) else {}
        )
        if claim in starts or claim in lane or place == 1 or self._thorough_left >= 0:
            return Estimate(place, self._seconds(claim, place, starts, lane, now))
        return Estimate(place, scheduler.queue[place - 2].wait_seconds)

    def of_all(self, now: float, newcomers_until: float) -> Iterator[tuple[Claim, Estimate]]:
        scheduler = self._scheduler
        starts = dict(_simulate(scheduler, now, newcomers_until, 4 * _STEPS))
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


class _SimulatedSlots:
    """The holders to come, and the time."""

    def __init__(self, ends: Iterable[tuple[float, int]], capacity: Capacity, now: float):
        self.at = now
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


def _simulate(
    scheduler: SlotScheduler, now: float, newcomers_until: float, steps: int
) -> Iterator[tuple[Claim, float]]:
    """Each waiter, with the time at which its turn comes, whether or not it waits that long."""
    slots = _SimulatedSlots(_ends(scheduler, list(scheduler.holders), now), scheduler.capacity, now)
    gone: set[Claim] = set()
    ranked = _front(scheduler.eligible(scheduler.queue, now), gone)
    aged = _front(scheduler.eligible(scheduler.by_age, now), gone)
    arrivals = _arrivals(scheduler, now, newcomers_until)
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


def _arrivals(scheduler: SlotScheduler, now: float, newcomers_until: float) -> Iterator[_Waiter]:
    """The latest arrivals over again, evenly spaced."""
    span = _ARRIVAL_SERVICES * scheduler.service.mean_seconds
    if len(scheduler.arrivals) == scheduler.arrivals.maxlen:
        span = min(span, max(now - scheduler.arrivals[0][0], 1e-3))
    recent = [claim for at, claim in scheduler.arrivals if now - span <= at < now]
    has_returning = any(claim.request.is_returning for claim in recent)
    # The first comes after the median of an exponential gap.
    for number, like in zip(count(), cycle(recent)):
        at = now + (number + math.log(2)) * span / len(recent)
        if like.request.is_returning or at < newcomers_until:
            band, ranked_at, _ = like.order
            order = band, at + ranked_at - like.arrived_at, -number - 1
            yield _Waiter(order, at, at + like.gives_up_at - like.queued_at, like, False)
        elif not has_returning:
            return


def _simulate_lane(scheduler: SlotScheduler, now: float) -> Iterator[tuple[Claim, float]]:
    """As if the long contexts were alone, in their share of the memory."""
    if waiters := list(filter(scheduler.is_long, scheduler.queue)):
        ends = _ends(scheduler, list(filter(scheduler.is_long, scheduler.holders)), now)
        slots = _SimulatedSlots(ends, Capacity(tokens=scheduler.lane_tokens(now)), now)
        for claim in waiters:
            while not slots.fits(claim.tokens) and slots.next_end < math.inf:
                slots.end_one()
            yield claim, slots.at
            slots.start(scheduler.service.of(claim.request), claim.tokens)


def _ends(
    scheduler: SlotScheduler, holders: Sequence[Claim], now: float
) -> list[tuple[float, int]]:
    """When the holders leave, and the tokens that each frees.

    Of many holders with uncertain times, the first leaves well before any one is expected to. So
    each is given the median time of its place in the order, over several draws.
    """
    if not holders:
        return []
    ratios = scheduler.service.ratios
    expected = scheduler.service.expected([claim.request for claim in holders])
    served = np.array([claim.served_seconds + now - claim.granted_at for claim in holders])
    outlived = np.searchsorted(ratios, served / expected)
    evenly = (np.arange(_DRAWS)[:, None] + 0.5) / _DRAWS
    quantiles = (evenly + _GOLDEN * np.arange(len(holders)) ** 2) % 1
    drawn = (outlived + quantiles * (len(ratios) - outlived)).astype(int)
    left = ratios[np.minimum(drawn, len(ratios) - 1)] * expected - served
    # One that has outlived every earlier holder gets as long again as it is overdue.
    left = np.abs(left)
    times = np.sort(np.sort(left, axis=1), axis=0)[_DRAWS // 2].tolist()
    in_order = (holders[at] for at in np.argsort(left.mean(axis=0)).tolist())
    return [(now + time, claim.tokens) for claim, time in zip(in_order, times, strict=True)]
