"""Keeps each tenant within its quotas, and gives each its share of the tiers when they compete."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Protocol, runtime_checkable

from kvtier.cache.activity import DISK_SECONDS, MEMORY_SECONDS
from kvtier.cache.backends import Backing
from kvtier.cache.pool import Pool
from kvtier.eventloop.slices import tails_first
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.shares import Allowance, Shares
from kvtier.transfer.lifecycle import Store

_SLICE_CHUNKS = 500
# Without plans, a review only finds who has left.
_IDLE_REVIEW_SECONDS = 10.0


@runtime_checkable
class _Collecting(Protocol):
    """The S3 tier, which only a daemon that uses it imports."""

    quota_of: Callable[[bytes], tuple[str, int] | None] | None


class Quotas:
    def __init__(self, store: Store, allowance: Callable[[str], Allowance]) -> None:
        self._store = store
        self._mover = mover = store.mover
        self._allowance = allowance
        self._local = [one for one in mover.holders if one.state.bit & mover.local_tiers]
        self._tenant_of = mover.placement.tenant_of
        self._has_plans = False
        self._reviewed_at = -math.inf
        mover.activity.on_arrival = self._welcome

    def review(self, *, is_on: bool) -> None:
        """Read the allowances again. `is_on` says that there are plans."""
        now = time.monotonic()
        if not (is_on or self._has_plans) and now - self._reviewed_at < _IDLE_REVIEW_SECONDS:
            return
        self._reviewed_at = now
        if is_on != self._has_plans:
            self._has_plans = is_on
            self._store.sessions.quota.of_tenant = self._history_quota if is_on else None
            for backing in self._mover.backings:
                if isinstance(backing.tier, _Collecting):
                    backing.tier.quota_of = self._s3_quota if is_on else None
        self._review_shares()

    def _review_shares(self) -> None:
        """For one tenant without a plan, the tiers keep no accounts at all."""
        placement = self._mover.placement
        if not (self._has_plans or self._mover.activity.has_several(DISK_SECONDS)):
            placement.shares = {}
        elif not placement.shares:
            placement.shares = self._open_accounts()
        for shares in placement.shares.values():
            shares.review()

    def _welcome(self, tenant: str) -> None:
        """At once, or a flood could empty a tier before the next review."""
        if not self._mover.placement.shares:
            self._review_shares()
        for shares in self._mover.placement.shares.values():
            shares.note_return(tenant)

    def used_bytes(self) -> dict[str, Counter[str]]:
        """By tenant, and then by tier."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for tenant, size_bytes in (+self._store.sessions.quota.tenant_bytes).items():
            used[tenant]["history"] = size_bytes
        for tier, shares in self._mover.placement.shares.items():
            for tenant, account in shares.accounts.items():
                used[tenant][tier.name] += account.used_bytes
        return dict(used)

    async def trim(self) -> None:
        """Evict what is over a quota: new KV in memory, or any after a quota was lowered."""
        for holder in self._local:
            while self._trim_some(holder):
                await asyncio.sleep(0)

    def _trim_some(self, holder: Pool | Backing) -> bool:
        """Says whether there may be more to do at once."""
        shares, now, left = (
            self._mover.placement.shares.get(holder.state),
            time.time(),
            _SLICE_CHUNKS,
        )
        for account in shares.over_quota() if shares else ():
            while account.used_bytes > account.quota_bytes:
                victim = account.victim(now, holder.is_idle)
                if victim is None or not holder.evict(victim):
                    break
                if not (left := left - 1):
                    return True
        return False

    async def sweep(
        self, tiers: Collection[str], idle_seconds: float, applies_to: Callable[[str], bool]
    ) -> None:
        """Take those tenants' idle KV out of these tiers, tails first."""
        holders = [holder for holder in self._local if holder.state.name in tiers]
        cutoff, applies_to = time.time() - idle_seconds, cache(applies_to)

        def is_due(chunk: Chunk) -> bool:
            return chunk.used_at < cutoff and applies_to(self._tenant_of(chunk))

        async for chunk in tails_first(self._mover.placement.index, is_due):
            for holder in holders:
                if holder.state.is_leaf(chunk) and holder.is_idle(chunk):
                    holder.evict(chunk)

    def _open_accounts(self) -> dict[TierState, Shares]:
        placement, opened = self._mover.placement, {}
        for holder in self._local:
            tier = holder.state
            seconds = MEMORY_SECONDS if isinstance(holder, Pool) else DISK_SECONDS
            allowance = partial(self._allowance_within, seconds)
            shares = opened[tier] = Shares(tier, placement.policy, self._tenant_of, allowance)
            shares.open(placement.namespace_bytes[tier])
        return opened

    def _allowance_within(self, seconds: float, tenant: str) -> Allowance:
        is_away = not (self._has_plans or self._mover.activity.is_active(tenant, seconds))
        return self._allowance(tenant)._replace(is_away=is_away)

    def _history_quota(self, tenant: str) -> float:
        return self._allowance(tenant).quotas.get("history", math.inf)

    def _s3_quota(self, key: bytes) -> tuple[str, int] | None:
        namespace = self._store.namespaces.get(key)
        size_bytes = self._allowance(namespace.tenant).quotas.get("s3") if namespace else None
        return (namespace.tenant, size_bytes) if namespace and size_bytes is not None else None
