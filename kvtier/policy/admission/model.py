"""All that admission knows of one model."""

import math
from collections.abc import Hashable

from kvtier.policy.admission.capacity import Capacity, WorkerCapacity
from kvtier.policy.admission.demand import DemandEstimator, Resources
from kvtier.policy.admission.forecast import Forecaster
from kvtier.policy.admission.ladder import Ladder
from kvtier.policy.admission.scheduler import SlotScheduler

_MAX_LOAD = 100.0
# With no workers, any trace of past demand would otherwise be an infinite load.
_NEGLIGIBLE_SLOTS = 0.05
_TARGET_LOAD = 0.8


class ModelState:
    def __init__(self, scheduler: SlotScheduler) -> None:
        self.scheduler = scheduler
        self.demand = DemandEstimator(self.scheduler.service)
        self.ladder = Ladder()
        self.forecaster = Forecaster(scheduler)
        self.offers: dict[Hashable, WorkerCapacity] = {}
        self.is_limited = False
        """Whether workers have reported. Until then, everyone is let in."""
        self.closed_until = -math.inf
        """After a restart, nobody new gets in until those who hold slots have said so."""
        self.token_bytes = self.state_bytes = 0.0
        self.load = 0.0
        self._slope = 0.0
        """Of the load, per second."""
        self._measured_at = -math.inf
        self._typical_worker = Capacity()

    def count_offers(self, now: float) -> None:
        capacity = Capacity.of(self.offers.values())
        self.is_limited = True
        self.scheduler.capacity = capacity if now >= self.closed_until else Capacity(0, 0)
        if workers := len(self.offers):
            self.token_bytes = capacity.token_bytes
            self.state_bytes = max(offer.state_bytes for offer in self.offers.values())
            self._typical_worker = capacity._replace(
                slots=capacity.slots / workers, tokens=capacity.tokens / workers
            )

    @property
    def has_workers(self) -> bool:
        """Or expects them back."""
        return bool(self.offers) or self.closed_until > -math.inf

    @property
    def held_bytes(self) -> int:
        state_bytes = len(self.scheduler.holders) * self.state_bytes
        return round(self.scheduler.held_tokens * self.token_bytes + state_bytes)

    @property
    def workers_needed(self) -> int:
        """How many like those it has would bring the load down to a comfortable level."""
        need = self.demand.need
        if need.slots < _NEGLIGIBLE_SLOTS or not self.is_limited:
            return 0
        return max(1, math.ceil(min(self._typical_worker.share(*need), 1e6) / _TARGET_LOAD))

    def seconds_to(self, load: float) -> float:
        """Until the load gets there, if it goes on rising as it does."""
        return max(load - self.load, 0) / self._slope if self._slope > 0 else math.inf

    def measure(self, now: float) -> None:
        """Bring the load and the ladder up to date."""
        scheduler, rules = self.scheduler, self.scheduler.rules
        waiting = backlog = Resources()
        if scheduler.by_age:
            seconds = scheduler.service.expected([claim.request for claim in scheduler.by_age])
            # However long it will run, a waiter can use only one slot of a window.
            seconds = seconds.clip(max=rules.window_seconds)
            tokens = [claim.tokens for claim in scheduler.by_age]
            waiting = Resources(len(tokens), sum(tokens))
            backlog = Resources(float(seconds.sum()), float(seconds @ tokens))
        held = Resources(len(scheduler.holders), scheduler.held_tokens)
        self.demand.tick(now, rules.window_seconds, held, waiting, backlog)
        need = self.demand.need
        is_idle = need.slots < _NEGLIGIBLE_SLOTS or now < self.closed_until
        load = 0.0 if is_idle else min(scheduler.capacity.share(*need), _MAX_LOAD)
        if (passed := now - self._measured_at) > 0:
            fresh = -math.expm1(-4 * passed / rules.window_seconds)
            self._slope += fresh * ((load - self.load) / passed - self._slope)
        self.load, self._measured_at = load, now
        self.ladder.update(rules.steps, self.load, now, rules.window_seconds)
