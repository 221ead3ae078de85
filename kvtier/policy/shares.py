"""Divides each tier among tenants, so that one's flood evicts its own KV and not another's.

A tenant's share is its quota. Where the quotas of those who have KV in a tier add up to more than
the tier, the higher classes' are met first, and the first that does not fit is scaled down.
Tenants without a quota split the rest, unless they are away. What a tenant holds beyond its share
is anyone's to take.

One that has been away for an hour has no share of memory, and after a day none of the disk. Since
restores pass through host memory, a tenant that has nothing there may take one chunk's room from
anyone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvtier.policy.admission.rules import Rank
from kvtier.policy.eviction.base import Policy
from kvtier.policy.eviction.learned.leaves import Leaves
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.eviction.lru import LruPolicy
from kvtier.policy.index import Chunk, TierState

MayLeave = Callable[[Chunk], bool]

_LARGEST_OVER = 16
_EVICTIONS_PER_SURVEY = 64


class Allowance(NamedTuple):
    rank: Rank
    quotas: Mapping[str, int]
    is_away: bool = False


class Account:
    """One tenant's KV on one tier. It ranks its own leaves, as the policy would."""

    def __init__(self, tier: TierState, policy: Policy, allowance: Allowance) -> None:
        self.used_bytes = 0
        self._tier = tier
        self._order: Leaves | LruPolicy = (
            Leaves(tier, policy.worths, policy.worths)
            if isinstance(policy, LearnedPolicy)
            else LruPolicy([tier])
        )
        self.allow(allowance)

    def allow(self, allowance: Allowance) -> None:
        self.rank, self.is_away = allowance.rank, allowance.is_away
        self.quota_bytes: float = allowance.quotas.get(self._tier.name, math.inf)

    def adopt(self, leaves: Sequence[Chunk], size_bytes: int) -> None:
        """Take over a namespace's chunks, which end in these leaves."""
        self.used_bytes += size_bytes
        if isinstance(self._order, Leaves):
            self._order.extend(leaves)
        else:
            self._order.recovered(leaves, self._tier)

    def added(self, run: Sequence[Chunk], size_bytes: int) -> None:
        self.used_bytes += size_bytes
        if isinstance(self._order, Leaves):
            self._order.added(run[0], run[-1])
        else:
            self._order.added(run, self._tier)

    def removed(self, run: Sequence[Chunk], size_bytes: int) -> None:
        self.used_bytes -= size_bytes
        if isinstance(self._order, Leaves):
            self._order.removed(run[0], run[-1])
        else:
            self._order.removed(run, self._tier)

    def used(self, last: Chunk) -> None:
        if isinstance(self._order, Leaves):
            self._order.used(last)

    def victim(self, now: float, may_leave: MayLeave) -> Chunk | None:
        if isinstance(self._order, Leaves):
            return self._order.worst(now, may_leave)
        return self._order.victim(self._tier, now, may_leave)


class Shares:
    """Of one tier."""

    def __init__(
        self,
        tier: TierState,
        policy: Policy,
        tenant_of: Callable[[Chunk], str],
        allowance: Callable[[str], Allowance],
    ) -> None:
        self.accounts: dict[str, Account] = {}
        self._tier = tier
        self._policy = policy
        self._tenant_of = tenant_of
        self._allowance = allowance
        self._over_quota: set[Account] = set()
        self._promised_bytes = [0.0] * len(Rank)
        self._unlimited = 0
        self._largest_over: Sequence[Account] = ()
        self._evictions_left = 0

    def account(self, chunk: Chunk) -> Account:
        tenant = self._tenant_of(chunk)
        if (account := self.accounts.get(tenant)) is None:
            account = Account(self._tier, self._policy, self._allowance(tenant))
            self.accounts[tenant] = account
            self._promise(account)
        return account

    def open(self, namespace_bytes: Mapping[bytes, int]) -> None:
        """Charge what the tier holds already. `review` follows."""
        leaves: defaultdict[bytes, list[Chunk]] = defaultdict(list)
        for leaf in self._policy.leaves(self._tier):
            leaves[leaf.info.namespace].append(leaf)
        for namespace, alike in leaves.items():
            self.account(alike[0]).adopt(alike, namespace_bytes[namespace])

    def review(self) -> None:
        """Read the allowances again, and close the empty accounts."""
        self.accounts = {name: it for name, it in self.accounts.items() if it.used_bytes}
        self._promised_bytes, self._unlimited = [0.0] * len(Rank), 0
        for tenant, account in self.accounts.items():
            account.allow(self._allowance(tenant))
            self._promise(account)
        self._over_quota = {it for it in self.accounts.values() if it.used_bytes > it.quota_bytes}

    def note_return(self, tenant: str) -> None:
        if (account := self.accounts.get(tenant)) is not None and account.is_away:
            account.is_away = False
            self._promise(account)

    def added(self, run: Sequence[Chunk], size_bytes: int) -> None:
        account = self.account(run[0])
        account.added(run, size_bytes)
        if account.used_bytes > account.quota_bytes:
            self._over_quota.add(account)

    def removed(self, run: Sequence[Chunk], size_bytes: int) -> None:
        self.account(run[0]).removed(run, size_bytes)

    def used(self, last: Chunk) -> None:
        if (account := self.accounts.get(self._tenant_of(last))) is not None:
            account.used(last)

    def over_quota(self) -> list[Account]:
        self._over_quota = {it for it in self._over_quota if it.used_bytes > it.quota_bytes}
        return list(self._over_quota)

    def share_bytes(self, account: Account) -> float:
        if account.is_away:
            return 0.0
        capacity_bytes, promised = self._tier.capacity_bytes, self._promised_bytes
        if account.quota_bytes == math.inf:
            return max(0.0, capacity_bytes - sum(promised)) / max(self._unlimited, 1)
        left_bytes = max(0.0, capacity_bytes - sum(promised[: account.rank]))
        return account.quota_bytes * min(1.0, left_bytes / max(promised[account.rank], 1))

    def is_owed(self, chunk: Chunk, victim: Chunk) -> bool:
        """Whether the chunk gets the victim's room by right, whatever each is worth."""
        return self._is_within(chunk) and self.account(chunk) is not self.account(victim)

    def spare_bytes(self, chunk: Chunk, victim: Chunk) -> float:
        """What the victim's tenant holds beyond its share.

        Within its share, a tenant evicts its own KV only since nobody else has any to spare.
        """
        its = self.account(victim)
        excess_bytes = its.used_bytes - self.share_bytes(its)
        return math.inf if its is self.account(chunk) and excess_bytes <= 0 else excess_bytes

    def skips_threshold(self, chunk: Chunk) -> bool:
        """Whether it is written although the learned policy has evicted better chunks."""
        return isinstance(self._policy, LearnedPolicy) and self._is_within(chunk)

    def _is_within(self, chunk: Chunk) -> bool:
        own = self.account(chunk)
        return own.used_bytes + chunk.info.size_bytes <= self.share_bytes(own)

    def victim(self, chunk: Chunk, now: float, may_leave: MayLeave) -> Chunk | None:
        """What should make room for the chunk. Never what another tenant has within its share."""
        own = self.account(chunk)
        with_it = own.used_bytes + chunk.info.size_bytes
        if with_it > own.quota_bytes and own.used_bytes:
            return own.victim(now, may_leave)
        if (worst := self._policy.victim(self._tier, now, may_leave)) is None:
            return None
        its = self.account(worst)
        if (with_it if its is own else its.used_bytes) > self.share_bytes(its):
            return worst
        for account in self._over_share():
            if (victim := account.victim(now, may_leave)) is not None:
                return victim
        return worst if its is own else own.victim(now, may_leave)

    def _over_share(self) -> Iterator[Account]:
        """Furthest over first. A survey costs a pass over all tenants, so it serves for a while."""

        def excess_bytes(account: Account) -> float:
            return account.used_bytes - self.share_bytes(account)

        self._evictions_left -= 1
        if self._evictions_left > 0:
            yield from (account for account in self._largest_over if excess_bytes(account) > 0)
        over = (account for account in self.accounts.values() if excess_bytes(account) > 0)
        self._largest_over = sorted(over, key=excess_bytes, reverse=True)[:_LARGEST_OVER]
        self._evictions_left = _EVICTIONS_PER_SURVEY
        yield from self._largest_over

    def _promise(self, account: Account) -> None:
        if account.is_away:
            return
        if account.quota_bytes == math.inf:
            self._unlimited += 1
        else:
            self._promised_bytes[account.rank] += account.quota_bytes
