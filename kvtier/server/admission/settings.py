"""The settings for admission, tenants and the ladder."""

from typing import Annotated

from pydantic import BaseModel, Field, ValidationInfo, field_validator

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
from kvtier.server.config.values import Lifetime, Seconds

_RULES = Rules()


class CapacitySettings(BaseModel):
    """docs/admission.md describes each key. A reload changes all of them."""

    plans: dict[Name, PlanSettings] = {}
    default_plan: str | None = None
    tenants: dict[TenantName, TenantSettings] = {}
    ladder: LadderSettings = LadderSettings()
    ladder_window: Annotated[Seconds, Field(ge=0.1, le=86400)] = _RULES.window_seconds
    queue_length: Annotated[Count, Field(ge=0, le=2**14)] = _RULES.queue_length
    queue_ageing: Seconds = _RULES.ageing_seconds
    yield_after: Lifetime = _RULES.yield_after_seconds
    long_context_tokens: Annotated[Count, Field(gt=0)] = _RULES.long_tokens
    long_context_share: Share = _RULES.long_share
    ticket_timeout: Annotated[Seconds, Field(ge=2, le=86400)] = 10.0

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
