"""The settings for admission, tenants and the ladder."""

from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from kvtier.policy.admission.rules import Plans, Rules, Tenancy
from kvtier.server.admission.ladder_settings import LadderSettings
from kvtier.server.admission.plan_settings import (
    Count,
    Name,
    PlanSettings,
    Share,
    TenantName,
    TenantSettings,
)
from kvtier.server.config.values import Lifetime, Seconds, Section

_RULES = Rules()


class CapacitySettings(Section):
    """Admission and tenants

    `kvtier-admin reload` or SIGHUP applies all of these without disturbing a ticket.
    """

    plans: dict[Name, PlanSettings] = Field({})
    """A table for each plan, with the limits of the tenants that have it."""
    default_plan: str | None = None
    """The plan of a tenant that `tenants` does not list. Without it, that tenant has no limits."""
    tenants: dict[TenantName, TenantSettings] = Field({})
    """A table for each tenant, which names its plan."""
    ladder: LadderSettings = LadderSettings()
    """The steps that are taken under lasting overload. Set a step to `true`, `false` or a table of
    its keys. Only `close_gate` is on the ladder by default. Every step takes `trigger`, the load at
    which it comes on, and `recover`, the load below which it goes off after a `ladder_window`."""
    ladder_window: Annotated[Seconds, Field(ge=0.1, le=86400)] = _RULES.window_seconds
    """The time over which a model's load is averaged."""
    queue_length: Annotated[Count, Field(ge=0, le=2**14)] = _RULES.queue_length
    """How many requests may wait for each model. A full queue refuses the last in line, who need
    not be the latest."""
    queue_ageing: Seconds = _RULES.ageing_seconds
    """Shorter work passes a waiter for at most this long. Those who have waited this long get one
    slot in eight, whatever their class, and are never asked to yield."""
    yield_after: Lifetime = _RULES.yield_after_seconds
    """How long a class waits before a holder of a lower class is asked to yield; or `never`."""
    long_context_tokens: Annotated[Count, Field(gt=0)] = _RULES.long_tokens
    """Requests of this many tokens wait in a lane of their own."""
    long_context_share: Share = _RULES.long_share
    """The share of KV memory that this lane may hold while short requests are about. One long
    request may always run."""
    ticket_timeout: Annotated[Seconds, Field(ge=2, le=86400)] = 10.0
    """How long a client may be silent before it loses its tickets."""

    @field_validator("default_plan")
    @classmethod
    def _is_a_plan(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None:
            _check_plan(name, "", info)
        return name

    @field_validator("tenants")
    @classmethod
    def _have_plans(
        cls, tenants: dict[str, TenantSettings], info: ValidationInfo
    ) -> dict[str, TenantSettings]:
        for name, tenant in tenants.items():
            _check_plan(tenant.plan, f"for tenant {name!r}, ", info)
        return tenants

    @property
    def rules(self) -> Rules:
        plans = {name: plan.as_plan(name) for name, plan in self.plans.items()}
        tenancies = {
            name: Tenancy(plans[tenant.plan], tenant.expires_at)
            for name, tenant in self.tenants.items()
        }
        return Rules(
            Plans(tenancies, plans.get(self.default_plan or ""), are_defined=bool(plans)),
            self.ladder.steps,
            self.queue_length,
            self.queue_ageing,
            self.yield_after or float("inf"),
            self.long_context_tokens,
            self.long_context_share,
            self.ladder_window,
        )


def _check_plan(name: str, where: str, info: ValidationInfo) -> None:
    # Plans that are wrong themselves have their own message.
    plans = info.data.get("plans")
    if plans is not None and name not in plans:
        known = f"the plans are {', '.join(plans)}" if plans else f"add a table [plans.{name}]"
        raise ValueError(f"{where}{name!r} is not a plan; {known}")
