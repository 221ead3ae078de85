"""Which tenants have used KV lately, and so compete for the tiers."""

import math
import time
from collections.abc import Callable

MEMORY_SECONDS = 3600.0
DISK_SECONDS = 86400.0
"""A tenant that has been away for this long has no share there, and its KV is anyone's to take."""


class Activity:
    def __init__(self) -> None:
        self.on_arrival: Callable[[str], None] = lambda tenant: None
        """Is told of a tenant that is new, or back after `MEMORY_SECONDS`."""
        self._seen_at: dict[str, float] = {}
        self._latest = ""
        self._other_at = -math.inf
        """When any tenant but the latest was last seen."""

    def note(self, tenant: str) -> None:
        now, before = time.monotonic(), self._seen_at.get(tenant, -math.inf)
        self._seen_at[tenant] = now
        if tenant != self._latest:
            self._latest, self._other_at = tenant, self._seen_at.get(self._latest, -math.inf)
        if now - before > MEMORY_SECONDS:
            self.on_arrival(tenant)

    def is_active(self, tenant: str, within_seconds: float) -> bool:
        return time.monotonic() - self._seen_at.get(tenant, -math.inf) <= within_seconds

    def has_several(self, within_seconds: float) -> bool:
        return time.monotonic() - self._other_at <= within_seconds
