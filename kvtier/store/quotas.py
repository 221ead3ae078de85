"""Keeps each tenant within its quotas, in every tier and in its histories."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import Protocol, runtime_checkable

from kvtier.policy.index import Chunk, Shelf
from kvtier.policy.shares import Allowance, Shares
from kvtier.store.backing import Backing
from kvtier.store.pool import Pool
from kvtier.store.store import Store
from kvtier.store.walks import tails_first

_SLICE_CHUNKS = 500


@runtime_checkable
class _Collecting(Protocol):
    """The S3 tier, which only a daemon that uses it imports."""

    quota_of: Callable[[bytes], tuple[str, int] | None] | None


class Quotas:
    def __init__(self, store: Store, allowance: Callable[[str], Allowance]) -> None:
        self._store = store
        self._mover = mover = store.mover
        self._allowance = allowance
        self._local = [one for one in mover.holders if one.shelf.bit & mover.local_tiers]
        self._tenant_of = mover.ledger.tenant_of
        self._is_on = False

    def review(self, *, is_on: bool) -> None:
        """Read the allowances again. While off, the tiers keep no accounts at all."""
        if is_on != self._is_on:
            self._is_on = is_on
            self._mover.ledger.shares = self._open_accounts() if is_on else {}
            self._store.sessions.quota.of_tenant = self._history_quota if is_on else None
            for backing in self._mover.backings:
                if isinstance(backing.tier, _Collecting):
                    backing.tier.quota_of = self._s3_quota if is_on else None
        for shares in self._mover.ledger.shares.values():
            shares.review()

    def used_bytes(self) -> dict[str, Counter[str]]:
        """By tenant, and then by tier."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for tenant, size_bytes in (+self._store.sessions.quota.tenant_bytes).items():
            used[tenant]["history"] = size_bytes
        for shelf, shares in self._mover.ledger.shares.items():
            for tenant, account in shares.accounts.items():
                used[tenant][shelf.name] += account.used_bytes
        return dict(used)

    async def trim(self) -> None:
        """Evict what is over a quota: new KV in memory, or any after a quota was lowered."""
        for holder in self._local:
            while self._trim_some(holder):
                await asyncio.sleep(0)

    def _trim_some(self, holder: Pool | Backing) -> bool:
        """Says whether there may be more to do at once."""
        shares, now, left = self._mover.ledger.shares.get(holder.shelf), time.time(), _SLICE_CHUNKS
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
        holders = [holder for holder in self._local if holder.shelf.name in tiers]
        cutoff, applies_to = time.time() - idle_seconds, cache(applies_to)

        def is_due(chunk: Chunk) -> bool:
            return chunk.used_at < cutoff and applies_to(self._tenant_of(chunk))

        async for chunk in tails_first(self._mover.ledger.index, is_due):
            for holder in holders:
                if holder.shelf.is_leaf(chunk) and holder.is_idle(chunk):
                    holder.evict(chunk)

    def _open_accounts(self) -> dict[Shelf, Shares]:
        ledger, opened = self._mover.ledger, {}
        for holder in self._local:
            shelf = holder.shelf
            shares = opened[shelf] = Shares(shelf, ledger.policy, self._tenant_of, self._allowance)
            shares.open(ledger.namespace_bytes[shelf])
        return opened

    def _history_quota(self, tenant: str) -> float:
        return self._allowance(tenant).quotas.get("history", math.inf)

    def _s3_quota(self, key: bytes) -> tuple[str, int] | None:
        namespace = self._store.namespaces.get(key)
        size_bytes = self._allowance(namespace.tenant).quotas.get("s3") if namespace else None
        return (namespace.tenant, size_bytes) if namespace and size_bytes is not None else None
