"""Bounds what one tenant's leases hold of a pool, over all of its connections."""

from kvtier.cache.tenants.activity import MEMORY_SECONDS, TenantActivity
from kvtier.eventloop.wait_queue import TenantWaitQueues

# A lease can't be taken back, so room must be left for a tenant that has yet to come.
_HELD_PER_FREE = 3


class LeaseShares:
    """A tenant may hold three times what no lease holds, and an equal part once others are about.

    It may always hold one chunk. Cached chunks do not count: `Shares` divides those.
    """

    def __init__(self, capacity_bytes: int, activity: TenantActivity) -> None:
        self.waiters = TenantWaitQueues()
        self.held_bytes: dict[str, int] = {}
        self._capacity_bytes = self._free_bytes = capacity_bytes
        self._activity = activity

    def take(self, tenant: str, size_bytes: int, count: int = 1) -> int:
        """Charges the tenant for as many of `count` chunks as it may hold, and says how many."""
        held_bytes = self.held_bytes.get(tenant, 0)
        room_bytes = (_HELD_PER_FREE * self._free_bytes - held_bytes) // (_HELD_PER_FREE + 1)
        if self._activity.has_several(MEMORY_SECONDS):
            part_bytes = self._capacity_bytes // max(len(self.held_bytes) + (not held_bytes), 2)
            room_bytes = min(room_bytes, part_bytes - held_bytes)
        if count := min(count, max(room_bytes // size_bytes, 0 if held_bytes else 1)):
            self.held_bytes[tenant] = held_bytes + size_bytes * count
            self._free_bytes -= size_bytes * count
        return count

    def give_back(self, tenant: str, size_bytes: int) -> None:
        if held_bytes := self.held_bytes.pop(tenant, 0) - size_bytes:
            self.held_bytes[tenant] = held_bytes
        self._free_bytes += size_bytes
        self.waiters.wake()
