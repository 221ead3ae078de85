"""The Capacity service: the gate, the tenants, and reloading."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast, get_args

from kvtier.core.errors import Error, InvalidArgument, StartupError
from kvtier.eventloop.tasks import shielded
from kvtier.history.quota.limits import HistoryQuota
from kvtier.policy.admission.admission import Admission, Gate
from kvtier.server.admission.settings import CapacitySettings
from kvtier.server.admission.state import StateFile
from kvtier.server.admission.status import capacity_status
from kvtier.server.admission.tenants import QuotaEnforcer
from kvtier.server.admission.tickets import TicketRegistry
from kvtier.server.auth.access import Access
from kvtier.server.config.settings import Settings
from kvtier.server.rpc.guard import Call
from kvtier.wire.v1 import capacity_pb2 as pb

log = logging.getLogger(__name__)


@dataclass
class CapacityService:
    settings: Settings
    reread_settings: Callable[[], Settings]
    """Reads the config file again. Raises `StartupError`."""
    access: Access
    admission: Admission
    registry: TicketRegistry
    enforcer: QuotaEnforcer
    history_quota: HistoryQuota
    state: StateFile
    _reloading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def status(self) -> pb.CapacityStatus:
        return capacity_status(self.admission)

    async def get_capacity(self, request: pb.GetCapacityRequest, call: Call) -> pb.CapacityStatus:
        return self.status()

    async def set_gate(self, request: pb.SetGateRequest, call: Call) -> pb.CapacityStatus:
        if request.gate not in get_args(Gate):
            raise InvalidArgument(f"the gate is open, closed or auto, not {request.gate[:64]!r}")
        await shielded(self.state.keep(self.admission, cast(Gate, request.gate)))
        log.info("the gate is set to %s", request.gate)
        return self.status()

    async def list_tenants(
        self, request: pb.ListTenantsRequest, call: Call
    ) -> pb.ListTenantsResponse:
        admission, now = self.admission, time.time()
        plans, used = admission.rules.plans, self.enforcer.quotas.used_bytes()
        for name, size_bytes in (+self.history_quota.tenant_bytes).items():
            used[name]["history"] = size_bytes
        names = {*plans.tenancies, *used, *admission.limits.tickets}
        response = pb.ListTenantsResponse()
        for name in [request.tenant] if request.tenant else sorted(names):
            plan, tenancy = plans.of(name, now), plans.tenancies.get(name)
            expires_at = tenancy.expires_at if tenancy else math.inf
            response.tenants.add(
                tenant=name,
                plan=plan.name,
                priority_class=plan.rank.label,
                expires_at=expires_at if expires_at < math.inf else None,
                has_expired=now >= expires_at,
                tickets=admission.limits.tickets[name],
                used_bytes=used.get(name),
                quota_bytes=self.enforcer.allowances.of(name).quotas,
            )
        return response

    async def reload(self, request: pb.ReloadRequest, call: Call) -> pb.ReloadResponse:
        return await self.read_again()

    async def reload_on(self, hung_up: asyncio.Event) -> None:
        while True:
            await hung_up.wait()
            hung_up.clear()
            try:
                await self.read_again()
            except Error as error:
                log.error("%s", error)

    async def read_again(self) -> pb.ReloadResponse:
        """Raises `InvalidArgument`, and then nothing has changed."""
        async with self._reloading:
            try:
                new = await asyncio.to_thread(self.reread_settings)
                await self.access.reload()
            except StartupError as error:
                raise InvalidArgument(f"nothing was reloaded: {error}") from None
            self.admission.change_rules(new.rules)
            self.registry.timeout_seconds = new.ticket_timeout
            self.enforcer.review()
        fixed = Settings.model_fields.keys() - CapacitySettings.model_fields.keys()
        changed = sorted(key for key in fixed if getattr(new, key) != getattr(self.settings, key))
        log.info("reloaded: %d plans, %d tenants", len(new.plans), len(new.tenants))
        if changed:
            log.warning("it takes a restart to change %s", ", ".join(changed))
        return pb.ReloadResponse(
            plans=len(new.plans), tenants=len(new.tenants), needs_restart=changed
        )
