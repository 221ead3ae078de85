"""Which tenants have used KV lately, and so compete for the tiers."""

import math
import time

MEMORY_SECONDS = 3600.0
DISK_SECONDS = 86400.0
"""A tenant that has been away for this long has no share there, and its KV is anyone's to take."""


class TenantActivity:
    def __init__(self) -> None:
        self._seen_at: dict[str, float] = {}
        self._latest = ""
        self._other_at = -math.inf
        """When any tenant but the latest was last seen."""

    def note(self, tenant: str) -> bool:
        """Says whether the tenant is new, or back after `MEMORY_SECONDS`."""
        now, before = time.monotonic(), self._seen_at.get(tenant, -math.inf)
        self._seen_at[tenant] = now
        if tenant != self._latest:
            self._latest, self._other_at = tenant, self._seen_at.get(self._latest, -math.inf)
        return now - before > MEMORY_SECONDS

    def is_active(self, tenant: str, within_seconds: float) -> bool:
        return time.monotonic() - self._seen_at.get(tenant, -math.inf) <= within_seconds

    def has_several(self, within_seconds: float) -> bool:
        return time.monotonic() - self._other_at <= within_seconds
