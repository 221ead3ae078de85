"""The room that histories take. None is evicted to make room, so a full quota refuses growth."""

import math
from collections.abc import Callable

from kvtier.core.errors import Overloaded
from kvtier.core.units import format_size
from kvtier.history.quota.fair_share import FairShare

_RETRY_SECONDS = 60.0


class HistoryQuota(FairShare):
    def __init__(
        self,
        capacity_bytes: int,
        plan_bytes: Callable[[str], float] = lambda tenant: math.inf,
        *,
        follows_disk: bool = False,
    ) -> None:
        """`plan_bytes` gives a tenant's own quota."""
        super().__init__(capacity_bytes)
        self.replaced = FairShare(capacity_bytes)
        """Replaced histories have room of their own, so that they keep out no new one."""
        self._plan_bytes = plan_bytes
        self.follows_disk = follows_disk
        """The capacity is then an estimate, which the save that reaches it may pass."""
        self.disk_level = 0.0
        """How much of the disk's room for histories is taken, whatever their quota."""
        self.note = ""
        """A sentence that warns of a limit, if one is near."""
        self.full_in_seconds = math.inf

    def check(self, tenant: str, growth_bytes: int, *, is_save: bool) -> None:
        """Without `is_save`, another daemon has acknowledged the history, so no share applies."""
        plan_bytes, own_bytes = self._plan_bytes(tenant), self.tenant_bytes[tenant]
        counted_bytes = 1 if self.follows_disk else growth_bytes
        is_full = self.used_bytes + counted_bytes > self.capacity_bytes
        is_past_share = own_bytes + counted_bytes > self.limit_bytes(tenant)
        if is_full and (is_past_share or plan_bytes < math.inf):
            raise _refusal(f"histories fill {self._room()}; {self.remedy}")
        if is_save and own_bytes + growth_bytes > plan_bytes:
            raise _refusal(
                f"the histories of tenant {tenant!r} fill its plan's quota of "
                f"{format_size(plan_bytes)}; delete sessions, or change its plan"
            )
        if is_save and is_past_share and plan_bytes == math.inf:
            raise _refusal(
                f"the histories of tenant {tenant!r} fill its share of {self._room()}; "
                f"{self.remedy}"
            )

    def check_replacement(self, tenant: str) -> None:
        """The replacement that reaches the limit may pass it, so that any history can be cut."""
        limit_bytes = min(self.replaced.limit_bytes(tenant), self._plan_bytes(tenant))
        if (own_bytes := self.replaced.tenant_bytes[tenant]) and own_bytes >= limit_bytes:
            raise _refusal(
                f"the replaced histories of tenant {tenant!r} fill their "
                f"{format_size(max(0, limit_bytes))}, so this history can't be replaced; "
                f"lower replaced_ttl, or {self.remedy}"
            )

    @property
    def level(self) -> float:
        """1 once saves of any kind are refused."""
        return max(self.fill, self.replaced.fill, self.disk_level)

    @property
    def remedy(self) -> str:
        more = "free space under data_dir" if self.follows_disk else "raise history_size"
        return f"delete sessions, set history_ttl, or {more}"

    def _room(self) -> str:
        size = format_size(self.capacity_bytes)
        return (
            f"the {size} that the disk has for them"
            if self.follows_disk
            else f"their quota of {size}"
        )


def _refusal(message: str) -> Overloaded:
    return Overloaded(message, retry_after=_RETRY_SECONDS)
