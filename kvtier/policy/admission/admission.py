"""Decides on each request: a slot, a place in the queue, another model, or a refusal."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Literal, NoReturn, Protocol

from kvtier.core.errors import InvalidArgument, Overloaded, OverPlan, PermissionDenied
from kvtier.policy.admission.capacity import WorkerCapacity
from kvtier.policy.admission.claim import Advice, Claim, ClaimState, Refusal, SlotRequest
from kvtier.policy.admission.forecast import Estimate
from kvtier.policy.admission.ladder import cut_to
from kvtier.policy.admission.limits import TenantLimiter
from kvtier.policy.admission.model import ModelState
from kvtier.policy.admission.preempt import should_yield
from kvtier.policy.admission.recent import RecentSessions
from kvtier.policy.admission.rules import Rank, Rules, StepKind, TenantPlan
from kvtier.policy.admission.scheduler import SlotScheduler

Gate = Literal["auto", "open", "closed"]

REASONS = ("busy", "concurrency", "expired", "gate", "queue_full", "rate", "timeout")
_REFRESH_SECONDS = 0.5
_IDLE_MODELS = 32
_LEAST_RETRY_SECONDS = 0.05


class AdmissionListener(Protocol):
    def changed(self, claim: Claim) -> None:
        """Its caller has something to learn."""

    def waited(self, rank: Rank, seconds: float) -> None:
        """A claim got its slot."""

    def stepped(self, model: str, kind: StepKind, is_on: bool, load: float) -> None: ...


class Admission:
    """`now` is on any clock that never goes back. Plans expire by `unix_time`."""

    def __init__(
        self, rules: Rules, listener: AdmissionListener, unix_time: Callable[[], float]
    ) -> None:
        self.rules = rules
        self.gate: Gate = "auto"
        self.models: dict[str, ModelState] = {}
        self.limits = TenantLimiter()
        self.recent = RecentSessions()
        self.refused: Counter[str] = Counter(dict.fromkeys(REASONS, 0))
        self.routed: Counter[str] = Counter()
        self._listener = listener
        self._unix_time = unix_time
        self._refreshed_at = -math.inf

    def change_rules(self, rules: Rules) -> None:
        self.rules = rules
        for model in self.models.values():
            model.scheduler.change_rules(rules)

    def offer(self, name: str, worker: Hashable, offer: WorkerCapacity | None, now: float) -> None:
        """Set or withdraw a worker's capacity."""
        model = self._model(name)
        model.offers.pop(worker, None)
        if offer is not None:
            model.offers[worker] = offer
        model.count_offers(now)
        self._schedule(model, now)

    def expect_workers(self, name: str, until: float, now: float) -> None:
        """After a restart: the model had workers, who with their holders need a moment."""
        model = self._model(name)
        model.closed_until = until
        model.count_offers(now)

    def is_gate_closed(self, name: str) -> bool:
        model = self.models.get(name)
        is_on = model is not None and StepKind.CLOSE_GATE in model.ladder.on
        return self.gate == "closed" or (self.gate == "auto" and is_on)

    def arrive(self, request: SlotRequest, patience_seconds: float, now: float) -> Claim:
        """A claim that is held or waiting. Raises for one that is neither."""
        if self.rules.plans.has_lapsed(request.tenant, self._unix_time()):
            self.refused["expired"] += 1
            raise PermissionDenied(f"the plan of tenant {request.tenant!r} has expired")
        home = self._model(request.model)
        plan, rank = self._terms(request)
        advice = home.ladder.advice(rank)
        cut = cut_to(request, advice)
        self._check_size(home, cut.tokens + cut.output_tokens)
        # What a tenant sends beyond its own limits is no load, or it could degrade all others.
        if refusal := self._check_limits(request.tenant, plan, 1.0, home, now):
            self._refuse(refusal)
        if not home.demand.is_retry(request):
            home.demand.note(request)
        step = home.ladder.on.get(StepKind.CUT_FREE)
        if step and plan.rank is Rank.FREE and step.amount < 1:
            refusal = self._check_limits(request.tenant, plan, step.amount, home, now)
        if refusal := refusal or self._check_gate(cut, plan, rank, home, now):
            home.demand.note_rejected(request, now)
            self._refuse(refusal)
        if cut != request:
            home.demand.note_unserved(request, cut)
        claim = self._open(self._route(cut, rank, home, now), rank, advice, now)
        self._queue(claim, patience_seconds, now)
        if claim.refusal is not None:
            raise Overloaded(claim.refusal.message, claim.refusal.retry_after)
        return claim

    def rejoin(self, request: SlotRequest, advice: Advice, was_held: bool, now: float) -> Claim:
        """Take up a ticket that was lost, to a restart or to its holder's silence."""
        model = self._model(request.model)
        plan, rank = self._terms(request)
        seconds = model.scheduler.service.mean_seconds
        if refusal := self.limits.check_concurrency(request.tenant, plan, 1.0, seconds):
            self._refuse(refusal)
        claim = self._open(request, rank, advice, now)
        claim.is_timed = not was_held
        if was_held and (now < model.closed_until or model.scheduler.fits(claim.tokens)):
            model.scheduler.grant(claim, now)
            self.recent.add(request.tenant, request.session, now)
        else:
            self._queue(claim, math.inf, now)
        return claim

    def release(self, claim: Claim, now: float, *, is_done: bool) -> None:
        """`is_done` if its holder gave it back, so that its time is one to learn from."""
        if claim.state is ClaimState.OVER:
            return
        model, was_held = self.models[claim.request.model], claim.state is ClaimState.HELD
        self._close(claim, now)
        if not (was_held and is_done):
            model.demand.note_unserved(claim.request)
        if was_held:
            self.recent.add(claim.request.tenant, claim.request.session, now)
            if is_done and claim.is_timed:
                model.scheduler.service.observe(claim.request, claim.served_seconds)
                if claim.grown_tokens:
                    model.scheduler.grown_service.observe(claim.as_grown, claim.served_seconds)
        self._schedule(model, now)

    def stop_waiting(self, claim: Claim, now: float) -> None:
        """Its caller's time is up. If it has been granted meanwhile, that stands."""
        if claim.state is ClaimState.OVER:
            return
        model = self.models[claim.request.model]
        if claim.state is ClaimState.WAITING:
            self._reject(claim, "timeout", "no slot came free in time", now)
        elif claim.more_tokens:
            self._refuse_growth(claim, "no KV memory came free in time")
        self._schedule(model, now)

    def grow(self, claim: Claim, tokens: int, now: float) -> None:
        """Have it hold `tokens` in all: at once, or before any waiter of its class gets in."""
        if claim.state is not ClaimState.HELD:
            return
        model = self.models[claim.request.model]
        self._check_size(model, tokens)
        claim.refusal = None
        if (more_tokens := model.scheduler.capacity.rounded(tokens) - claim.tokens) > 0:
            model.scheduler.start_growing(claim, more_tokens)
            self._schedule(model, now)

    def give_way(self, claim: Claim, now: float) -> None:
        """Free its slot, and queue it again by the time at which it first came."""
        if claim.state is ClaimState.HELD:
            self.models[claim.request.model].scheduler.remove(claim, now)
            claim.request, claim.refusal = claim.request._replace(is_returning=True), None
            self._queue(claim, math.inf, now)

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing is held, awaited or degraded."""
        return all(
            model.scheduler.is_empty and not model.ladder.on and model.closed_until == -math.inf
            for model in self.models.values()
        )

    def tick(self, now: float) -> None:
        """Call this several times a second, or once a second while it `is_at_rest`."""
        is_refresh_due = now - self._refreshed_at >= _REFRESH_SECONDS
        if is_refresh_due:
            self._refreshed_at = now
            self.limits.prune(now)
        for name, model in list(self.models.items()):
            if (
                not model.is_limited
                and model.scheduler.is_empty
                and len(self.models) > _IDLE_MODELS
            ):
                del self.models[name]
                continue
            if now >= model.closed_until > -math.inf:
                model.closed_until = -math.inf
                model.count_offers(now)
            were_on = model.ladder.on.keys()
            model.measure(now)
            for kind in sorted(were_on ^ model.ladder.on.keys()):
                self._listener.stepped(name, kind, kind in model.ladder.on, model.load)
            self._schedule(model, now)
            self._ask_to_yield(model, now)
            model.forecaster.tick()
            if is_refresh_due and model.scheduler.by_age:
                for claim, found in model.forecaster.of_all(now, self._newcomers_until(name, now)):
                    claim.place, claim.wait_seconds = found
                    self._listener.changed(claim)

    def _model(self, name: str) -> ModelState:
        if name not in self.models:
            self.models[name] = ModelState(
                SlotScheduler(self.rules, self._granted, self._listener.changed)
            )
        return self.models[name]

    def _terms(self, request: SlotRequest) -> tuple[TenantPlan, Rank]:
        """Where there are plans, a request can only lower its class."""
        plans = self.rules.plans
        plan = plans.of(request.tenant, self._unix_time())
        if request.rank is None:
            return plan, plan.rank
        return plan, max(request.rank, plan.rank) if plans.are_defined else request.rank

    def _check_size(self, model: ModelState, tokens: int) -> None:
        capacity = model.scheduler.capacity
        if capacity.rounded(tokens) > capacity.largest_tokens:
            raise InvalidArgument(
                f"{tokens} tokens of prompt and output can never be admitted: the largest worker "
                f"has KV memory for {capacity.largest_tokens:.0f}"
            )

    def _check_limits(
        self, tenant: str, plan: TenantPlan, share: float, model: ModelState, now: float
    ) -> Refusal | None:
        seconds = model.scheduler.service.mean_seconds / max(self.limits.tickets[tenant], 1)
        refusal = self.limits.check_concurrency(tenant, plan, share, seconds)
        return refusal or self.limits.spend(tenant, plan, share, now)

    def _check_gate(
        self, request: SlotRequest, plan: TenantPlan, rank: Rank, model: ModelState, now: float
    ) -> Refusal | None:
        if request.is_returning or plan.is_gate_exempt or self.gate == "open":
            return None
        if self.gate == "auto":
            if (step := model.ladder.on_for(StepKind.CLOSE_GATE, rank)) is None:
                return None
            # As conversations end, their room goes to newcomers, or the workers would run dry.
            scheduler = model.scheduler
            is_spare = (
                scheduler.capacity.share(len(scheduler.holders), scheduler.held_tokens)
                < step.amount
            )
            if is_spare and scheduler.could_take(request.tokens + request.output_tokens, now):
                return None
        message = "the service is full, and takes no new sessions for now"
        return Refusal("gate", message, self.rules.window_seconds)

    def _route(self, request: SlotRequest, rank: Rank, home: ModelState, now: float) -> SlotRequest:
        """Another model is used only if its workers can start at once, and these can't."""
        tokens = request.tokens + request.output_tokens
        for name in home.ladder.fallbacks(request, rank):
            other = self.models.get(name)
            if other and other.offers and other.scheduler.could_take(tokens, now):
                if home.scheduler.could_take(tokens, now):
                    break
                self.routed[name] += 1
                home.demand.note_served(request)
                home.demand.note_unserved(request)
                other.demand.note(request)
                return request._replace(
                    model=name, token_bytes=other.token_bytes, state_bytes=other.state_bytes
                )
        return request

    def _open(self, request: SlotRequest, rank: Rank, advice: Advice, now: float) -> Claim:
        model = self.models[request.model]
        if not model.offers and (request.token_bytes or request.state_bytes):
            model.token_bytes, model.state_bytes = request.token_bytes, request.state_bytes
        self.limits.opened(request.tenant)
        tokens = model.scheduler.capacity.rounded(request.tokens + request.output_tokens)
        return Claim(request, rank, advice, now, tokens=tokens)

    def _queue(self, claim: Claim, patience_seconds: float, now: float) -> None:
        model = self.models[claim.request.model]
        scheduler = model.scheduler
        scheduler.join(claim, patience_seconds, now)
        self._schedule(model, now)
        if claim.state is ClaimState.WAITING and not patience_seconds:
            self._reject(claim, "busy", "there is no room at the moment", now)
        elif len(scheduler.queue) > self.rules.queue_length:
            # The last in line goes, so a flood of a low class can't keep a higher one out.
            self._reject(scheduler.queue[-1], "queue_full", "the queue is full", now)
        if claim.state is ClaimState.WAITING:
            claim.place, claim.wait_seconds = self._estimate(claim, now)

    def _estimate(self, claim: Claim, now: float) -> Estimate:
        name = claim.request.model
        return self.models[name].forecaster.of(claim, now, self._newcomers_until(name, now))

    def _newcomers_until(self, name: str, now: float) -> float:
        if self.is_gate_closed(name):
            return now
        step = self.rules.steps.get(StepKind.CLOSE_GATE) if self.gate == "auto" else None
        return now + self.models[name].seconds_to(step.trigger) if step else math.inf

    def _schedule(self, model: ModelState, now: float) -> None:
        scheduler = model.scheduler
        scheduler.schedule(now)
        # If every holder waits to grow, none will ever leave. The last of them must.
        if (
            scheduler.growers
            and len(scheduler.growers) == len(scheduler.holders)
            and now >= model.closed_until
        ):
            last = max(scheduler.growers, key=lambda claim: (claim.rank, claim.granted_at))
            self._refuse_growth(last, "every holder is waiting for KV memory; give way")

    def _granted(self, claim: Claim) -> None:
        self._listener.waited(claim.rank, claim.granted_at - claim.queued_at)
        self.recent.add(claim.request.tenant, claim.request.session, claim.granted_at)
        if not claim.served_seconds:
            self.models[claim.request.model].demand.note_served(claim.request)
        self._listener.changed(claim)

    def _ask_to_yield(self, model: ModelState, now: float) -> None:
        seconds = self.rules.yield_after_seconds
        if step := model.ladder.on.get(StepKind.PREEMPT_SOONER):
            seconds = min(seconds, step.amount)
        asked = should_yield(model.scheduler, seconds, now) if seconds < math.inf else set()
        for claim in model.scheduler.holders:
            if (claim in asked) != (claim.asked_at is not None):
                claim.asked_at = now if claim in asked else None
                self._listener.changed(claim)

    def _close(self, claim: Claim, now: float) -> None:
        self.models[claim.request.model].scheduler.remove(claim, now)
        self.limits.closed(claim.request.tenant)

    def _reject(self, claim: Claim, reason: str, why: str, now: float) -> None:
        model = self.models[claim.request.model]
        place, seconds = self._estimate(claim, now)
        self._close(claim, now)
        model.demand.note_rejected(claim.request, now)
        self.refused[reason] += 1
        scheduler = model.scheduler
        state = f"{len(scheduler.holders)} running, {place - 1} waiting ahead"
        if not model.offers:
            state = "no worker reports capacity for it"
        message = f"{claim.request.model!r} is busy: {why} ({state})"
        claim.refusal = Refusal(reason, message, max(seconds, _LEAST_RETRY_SECONDS))
        self._listener.changed(claim)

    def _refuse_growth(self, claim: Claim, why: str) -> None:
        scheduler = self.models[claim.request.model].scheduler
        message = f"the reservation can't grow by {claim.more_tokens} tokens: {why}"
        seconds = scheduler.service.mean_seconds / len(scheduler.holders)
        claim.refusal = Refusal("timeout", message, max(seconds, _LEAST_RETRY_SECONDS))
        scheduler.stop_growing(claim)
        self._listener.changed(claim)

    def _refuse(self, refusal: Refusal) -> NoReturn:
        self.refused[refusal.reason] += 1
        retry_after = max(refusal.retry_after, _LEAST_RETRY_SECONDS)
        if refusal.reason in ("rate", "concurrency"):
            raise OverPlan(refusal.message, retry_after, is_rate=refusal.reason == "rate")
        raise Overloaded(refusal.message, retry_after)
