"""Carries plans, and the ladder's first two steps, over to the store."""

import time

from kvtier.cache.quotas import Quotas
from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.rules import Rank, Rung, Step
from kvtier.policy.shares import Allowance
from kvtier.transfer.lifecycle import Store

_REVIEW_SECONDS = 0.9


class Tenants:
    """The tiers serve all models, so a step counts here if any model has it on."""

    def __init__(self, admission: Admission, store: Store) -> None:
        self.quotas = Quotas(store, self.allowance)
        self._admission = admission
        self._free_share = 1.0
        self._reviewed_at = self._swept_at = 0.0
        self.review()

    def allowance(self, tenant: str) -> Allowance:
        plan = self._admission.rules.plans.of(tenant, time.time())
        share = self._free_share if plan.rank is Rank.FREE else 1.0
        # Only memory is cut. What a passing surge took from the other tiers would be gone for good.
        quotas = {
            name: int(size_bytes * share) if name in ("gpu", "host") else size_bytes
            for name, size_bytes in plan.quotas.items()
        }
        return Allowance(plan.rank, quotas)

    def review(self) -> None:
        """Take up changes of plans, expiries and the ladder."""
        self._reviewed_at = time.monotonic()
        cut = self._step(Rung.CUT_FREE)
        self._free_share = cut.amount if cut else 1.0
        self.quotas.review(is_on=self._admission.rules.plans.are_defined)

    def is_busy(self) -> bool:
        """Without plans there are no quotas, and the ladder is off while admission rests."""
        return self._admission.rules.plans.are_defined or not self._admission.is_at_rest

    async def tend(self) -> None:
        now = time.monotonic()
        if now - self._reviewed_at >= _REVIEW_SECONDS:
            self.review()
        await self.quotas.trim()
        step = self._step(Rung.SHORTEN_RETENTION)
        if step and now - self._swept_at >= max(step.amount / 10, _REVIEW_SECONDS):
            self._swept_at = now
            await self.quotas.sweep(
                step.names, step.amount, lambda tenant: self.allowance(tenant).rank in step.ranks
            )

    def _step(self, rung: Rung) -> Step | None:
        is_on = any(rung in model.ladder.on for model in self._admission.models.values())
        return self._admission.rules.steps.get(rung) if is_on else None
