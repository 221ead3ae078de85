"""Holds each tenant to its plan's rate and concurrency."""

import math
from collections import Counter

from kvtier.policy.admission.claim import Refusal
from kvtier.policy.admission.rules import TenantPlan


class TenantLimiter:
    def __init__(self) -> None:
        self.tickets: Counter[str] = Counter()
        """Held or waiting, by tenant."""
        self._spent: dict[tuple[str, bool], tuple[float, float, float]] = {}
        """Token buckets, whole and cut: what is spent, as of when, and when it will all be back."""

    def opened(self, tenant: str) -> None:
        self.tickets[tenant] += 1

    def closed(self, tenant: str) -> None:
        self.tickets[tenant] -= 1
        if not self.tickets[tenant]:
            del self.tickets[tenant]

    def check_concurrency(
        self, tenant: str, plan: TenantPlan, share: float, retry_after: float
    ) -> Refusal | None:
        most = max(1.0, plan.concurrency * share)
        if self.tickets[tenant] + 1 <= most:
            return None
        message = f"tenant {tenant!r} is at its limit of {int(most)} requests at once"
        return Refusal("concurrency", message + _why(plan, share), retry_after)

    def spend(self, tenant: str, plan: TenantPlan, share: float, now: float) -> Refusal | None:
        """Count a request against that share of the plan's rate."""
        if plan.per_second == math.inf:
            return None
        key, rate, burst = (tenant, share < 1), plan.per_second * share, max(1, plan.burst * share)
        spent, at, _ = self._spent.get(key, (0.0, now, now))
        spent = max(0.0, min(spent, burst) - (now - at) * rate) + 1
        if spent > burst + 1e-9:
            message = f"tenant {tenant!r} is over its rate of {rate * 60:.3g} requests a minute"
            return Refusal("rate", message + _why(plan, share), (spent - burst) / rate)
        self._spent[key] = spent, now, now + spent / rate
        return None

    def prune(self, now: float) -> None:
        self._spent = {key: bucket for key, bucket in self._spent.items() if bucket[2] > now}


def _why(plan: TenantPlan, share: float) -> str:
    return f" (plan {plan.name!r}{', cut while the service is busy' if share < 1 else ''})"
