"""A trusted caller's caches for the tenants whose requests it serves."""

from kvtier.client.cache import Cache
from kvtier.client.connection.binding import Binding
from kvtier.client.outcomes.restores import RestoreOutcomes
from kvtier.core.errors import PermissionDenied
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb


class _TenantBinding(Binding):
    """It shares the epoch of the caller's own binding, so a new tenant costs no call."""

    def __init__(self, own: Binding, tenant: str) -> None:
        super().__init__(own.link, own.whole_spec)
        self.tenant, self.warns_when_retired = tenant, False
        self.outcomes = RestoreOutcomes(own.link, own.whole_spec, tenant)
        self._own = own

    def message(self, deadline: Deadline) -> pb.Binding:
        if not self._bound:
            own = self._own.message(deadline)
            # A daemon that does not know the field would mix all tenants' sessions.
            if not self._own.may_name_tenants:
                raise PermissionDenied(
                    "a client that acts for other tenants needs the trusted role, "
                    "and a daemon that is no older than itself"
                )
            self._bind(pb.Binding(spec=own.spec, epoch=own.epoch, tenant=self.tenant))
        return self._bound[0]

    def note(self, epoch_retired: bool) -> None:
        super().note(epoch_retired)
        self._own.note(epoch_retired)


def for_tenant(cache: Cache, tenant: str) -> Cache:
    """The same model's sessions and KV of another tenant. An empty tenant is the caller's own."""
    if not tenant:
        return cache
    own = cache._binding
    return Cache(
        own.of_tenants.get(tenant) or own.of_tenants.setdefault(tenant, _TenantBinding(own, tenant))
    )
