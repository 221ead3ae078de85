"""Divides room that nothing is evicted from among the tenants that want it."""

from collections import Counter
from collections.abc import Collection


class FairShare:
    """Each of N tenants is sure of 1/2N of the room, and the rest goes to whoever comes first.

    A tenant that is alone may take all of it. One that comes later then gets its part on top,
    within `overdraft_bytes`.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.overdraft_bytes = capacity_bytes // 2
        self.used_bytes = 0
        self.tenant_bytes: Counter[str] = Counter()
        """It has each tenant that has something stored, or that is expected."""
        self._expected: frozenset[str] = frozenset()
        # The sum over tenants of what each has of its sure part, and the part that this is for.
        self._covered_bytes = self._covered_of = 0

    def expect(self, tenants: Collection[str]) -> None:
        """Keep room for these, even while they have nothing stored."""
        before, self._expected = self._expected, frozenset(tenants)
        for tenant in before ^ self._expected:
            self.charge(tenant, 0)

    def charge(self, tenant: str, size_bytes: int) -> None:
        before = self.tenant_bytes[tenant]
        self.used_bytes += size_bytes
        self.tenant_bytes[tenant] = after = before + size_bytes
        self._covered_bytes += min(after, self._covered_of) - min(before, self._covered_of)
        if not after and tenant not in self._expected:
            del self.tenant_bytes[tenant]

    def limit_bytes(self, tenant: str) -> int:
        """How much the tenant may hold in all, while the others hold what they do."""
        own_bytes, tenants = self.tenant_bytes[tenant], len(self.tenant_bytes)
        tenants += tenant not in self.tenant_bytes
        if tenants == 1:
            return self.capacity_bytes
        sure_bytes = self.capacity_bytes // (2 * tenants)
        if sure_bytes != self._covered_of:
            self._covered_of = sure_bytes
            self._covered_bytes = sum(min(one, sure_bytes) for one in self.tenant_bytes.values())
        owed_bytes = sure_bytes * (tenants - 1) - self._covered_bytes + min(own_bytes, sure_bytes)
        left_bytes = self.capacity_bytes - (self.used_bytes - own_bytes)
        return max(left_bytes - owed_bytes, min(sure_bytes, left_bytes + self.overdraft_bytes))

    @property
    def fill(self) -> float:
        """1 once some tenant is refused. The one that holds the most is refused first."""
        if not self.used_bytes:
            return 0.0
        ((tenant, own_bytes),) = self.tenant_bytes.most_common(1)
        room_bytes = max(0, self.limit_bytes(tenant) - own_bytes)
        return self.used_bytes / (self.used_bytes + room_bytes)
