"""Carries plans, and the ladder's first two steps, over to the tiers."""

import time

from kvtier.cache.tenants.quotas import TierQuotas
from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.rules import Rank, StepKind, StepRule
from kvtier.policy.shares import Allowance

_REVIEW_SECONDS = 0.9


class PlanAllowances:
    """The tiers serve all models, so a step counts here if any model has it on."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._free_share = 1.0

    @property
    def has_plans(self) -> bool:
        return self._admission.rules.plans.are_defined

    def of(self, tenant: str) -> Allowance:
        """Safe on any thread."""
        plan = self._admission.rules.plans.of(tenant, time.time())
        share = self._free_share if plan.rank is Rank.FREE else 1.0
        # Only memory is cut. What a passing surge took from the other tiers would be gone for good.
        quotas = {
            name: int(size_bytes * share) if name in ("gpu", "host") else size_bytes
            for name, size_bytes in plan.quotas.items()
        }
        return Allowance(plan.rank, quotas)

    def follow_ladder(self) -> None:
        cut = self.step(StepKind.CUT_FREE)
        self._free_share = cut.amount if cut else 1.0

    def step(self, kind: StepKind) -> StepRule | None:
        is_on = any(kind in model.ladder.on for model in self._admission.models.values())
        return self._admission.rules.steps.get(kind) if is_on else None


class QuotaEnforcer:
    def __init__(self, allowances: PlanAllowances, quotas: TierQuotas) -> None:
        self.allowances = allowances
        self.quotas = quotas
        self._reviewed_at = self._swept_at = 0.0
        self.review()

    def review(self) -> None:
        """Take up changes of plans, expiries and the ladder."""
        self._reviewed_at = time.monotonic()
        self.allowances.follow_ladder()
        self.quotas.review()

    async def maintain(self) -> None:
        now, allowance = time.monotonic(), self.allowances.of
        if now - self._reviewed_at >= _REVIEW_SECONDS:
            self.review()
        await self.quotas.trim()
        step = self.allowances.step(StepKind.SHORTEN_RETENTION)
        if step and now - self._swept_at >= max(step.amount / 10, _REVIEW_SECONDS):
            self._swept_at = now
            await self.quotas.sweep(
                step.names, step.amount, lambda tenant: allowance(tenant).rank in step.ranks
            )
