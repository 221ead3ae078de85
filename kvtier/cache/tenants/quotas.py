"""Keeps each tenant within its quotas, and gives each its share of the tiers when they compete."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

from kvtier.cache.backends.backend import Backend
from kvtier.cache.pool import Pool
from kvtier.cache.tenants.activity import DISK_SECONDS, MEMORY_SECONDS, TenantActivity
from kvtier.cache.walks import tails_first
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.policy.shares import Allowance, Shares

_SLICE_CHUNKS = 500
# Without plans, a review only finds who has left.
_IDLE_REVIEW_SECONDS = 10.0


class Allowances(Protocol):
    """What each tenant's plan gives it now."""

    @property
    def has_plans(self) -> bool: ...

    def of(self, tenant: str) -> Allowance: ...


@dataclass(eq=False)
class TierQuotas:
    placement: PlacementIndex
    tiers: Sequence[Pool | Backend]
    """Those that only this daemon changes."""
    activity: TenantActivity
    allowances: Allowances

    def __post_init__(self) -> None:
        self._has_plans = False
        self._reviewed_at = -math.inf

    def review(self) -> None:
        """Read the allowances again. The first time comes after recovery."""
        now, has_plans = time.monotonic(), self.allowances.has_plans
        if has_plans or self._has_plans or now - self._reviewed_at >= _IDLE_REVIEW_SECONDS:
            self._reviewed_at, self._has_plans = now, has_plans
            self._review_shares()

    def _review_shares(self) -> None:
        """For one tenant without a plan, the tiers keep no accounts at all."""
        placement = self.placement
        if not (self._has_plans or self.activity.has_several(DISK_SECONDS)):
            placement.shares = {}
        elif not placement.shares:
            placement.shares = self._open_accounts()
        for shares in placement.shares.values():
            shares.review()

    def note_activity(self, tenant: str) -> None:
        """A newcomer gets its share at once, or a flood could empty a tier before the review."""
        if self.activity.note(tenant):
            if not self.placement.shares:
                self._review_shares()
            for shares in self.placement.shares.values():
                shares.note_return(tenant)

    def used_bytes(self) -> defaultdict[str, Counter[str]]:
        """By tenant, and then by tier."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for tier, shares in self.placement.shares.items():
            for tenant, account in shares.accounts.items():
                used[tenant][tier.name] += account.used_bytes
        return used

    async def trim(self) -> None:
        """Evict what is over a quota: new KV in memory, or any after a quota was lowered."""
        for tier in self.tiers:
            while self._trim_some(tier):
                await asyncio.sleep(0)

    def _trim_some(self, tier: Pool | Backend) -> bool:
        """Says whether there may be more to do at once."""
        shares, now, left = self.placement.shares.get(tier.state), time.time(), _SLICE_CHUNKS
        for account in shares.over_quota() if shares else ():
            while account.used_bytes > account.quota_bytes:
                victim = account.victim(now, tier.is_idle)
                if victim is None or not tier.evict(victim):
                    break
                if not (left := left - 1):
                    return True
        return False

    async def sweep(
        self, names: Collection[str], idle_seconds: float, applies_to: Callable[[str], bool]
    ) -> None:
        """Take those tenants' idle KV out of these tiers, tails first."""
        tiers = [tier for tier in self.tiers if tier.state.name in names]
        cutoff, applies_to = time.time() - idle_seconds, cache(applies_to)

        def is_due(chunk: Chunk) -> bool:
            return chunk.used_at < cutoff and applies_to(self.placement.tenant_of(chunk))

        async for chunk in tails_first(self.placement.index, is_due):
            for tier in tiers:
                if tier.state.is_leaf(chunk) and tier.is_idle(chunk):
                    tier.evict(chunk)

    def _open_accounts(self) -> dict[TierState, Shares]:
        placement, opened = self.placement, {}
        for tier in self.tiers:
            state = tier.state
            seconds = MEMORY_SECONDS if isinstance(tier, Pool) else DISK_SECONDS
            allowance = partial(self._allowance_within, seconds)
            shares = opened[state] = Shares(state, placement.policy, placement.tenant_of, allowance)
            shares.open(placement.namespace_bytes[state])
        return opened

    def _allowance_within(self, seconds: float, tenant: str) -> Allowance:
        is_away = not (self._has_plans or self.activity.is_active(tenant, seconds))
        return self.allowances.of(tenant)._replace(is_away=is_away)
