"""What the operator has decided: plans, the queue's terms and the ladder's steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Rank(IntEnum):
    """A priority class. The lower number goes first."""

    PREMIUM = 0
    PAID = 1
    FREE = 2

    @property
    def label(self) -> str:
        return self.name.lower()


class StepKind(IntEnum):
    """The ladder's steps, in the order in which they come on."""

    CUT_FREE = 1
    SHORTEN_RETENTION = 2
    PREEMPT_SOONER = 3
    CAP_OUTPUT = 4
    CAP_CONTEXT = 5
    FEATURES_OFF = 6
    FALLBACK = 7
    CLOSE_GATE = 8

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class TenantPlan:
    name: str = ""
    rank: Rank = Rank.PAID
    per_second: float = math.inf
    burst: float = math.inf
    concurrency: float = math.inf
    quotas: Mapping[str, int] = field(default_factory=dict)
    """Bytes, by the name of a tier or "history"."""
    is_gate_exempt: bool = False


NO_PLAN = TenantPlan()


class Tenancy(NamedTuple):
    plan: TenantPlan
    expires_at: float = math.inf


@dataclass(frozen=True)
class Plans:
    tenancies: Mapping[str, Tenancy] = field(default_factory=dict)
    default: TenantPlan | None = None
    are_defined: bool = False

    def of(self, tenant: str, now: float) -> TenantPlan:
        """`now` is Unix time. With no default to fall to, an expired plan's quotas still hold."""
        tenancy = self.tenancies.get(tenant)
        if tenancy is None:
            return self.default or NO_PLAN
        return tenancy.plan if now < tenancy.expires_at else self.default or tenancy.plan

    def has_lapsed(self, tenant: str, now: float) -> bool:
        tenancy = self.tenancies.get(tenant)
        return tenancy is not None and now >= tenancy.expires_at and self.default is None


@dataclass(frozen=True)
class Fallback:
    name: str
    ranks: frozenset[Rank] = frozenset(Rank)
    max_context_tokens: float = math.inf
    has_images: bool = False
    replaces: frozenset[str] = frozenset()
    """The models that it stands in for. Empty for all."""


@dataclass(frozen=True)
class StepRule:
    trigger: float
    recover: float
    ranks: frozenset[Rank] = frozenset(Rank)
    amount: float = 0.0
    """A share, seconds or tokens, as its rung needs."""
    names: tuple[str, ...] = ()
    """Tiers or features."""
    models: tuple[Fallback, ...] = ()


@dataclass(frozen=True)
class Rules:
    plans: Plans = field(default_factory=Plans)
    steps: Mapping[StepKind, StepRule] = field(default_factory=dict)
    queue_length: int = 1024
    ageing_seconds: float = 30.0
    yield_after_seconds: float = 5.0
    long_tokens: int = 32_768
    long_share: float = 0.5
    window_seconds: float = 30.0
