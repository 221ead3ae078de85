"""The tables [plans.NAME] and [tenants.NAME]."""

import contextlib
import difflib
import math
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from kvtier.core.limits import check_name, check_tenant
from kvtier.core.units import parse_duration
from kvtier.policy.admission.rules import Rank, TenantPlan
from kvtier.server.config.values import Section, Size

_RATE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:/|per\s)\s*([\d.]*)\s*([a-z]+)", re.ASCII)
_PERIODS = {"sec": "s", "second": "s", "minute": "min", "hour": "h", "day": "d"}


def _rank(value: object) -> Rank:
    if not isinstance(value, str) or value.upper() not in Rank.__members__:
        raise ValueError(f"{value!r} is not one of {', '.join(rank.label for rank in Rank)}")
    return Rank[value.upper()]


def _rate(value: object) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        if match := _RATE.fullmatch(str(value).strip().lower()):
            unit = _PERIODS.get(match[3].removesuffix("s"), match[3])
            count, seconds = float(match[1]), parse_duration(f"{match[2] or 1}{unit}")
            if count and seconds:
                return count, seconds
    raise ValueError(f'{value!r} is not a rate above 0; write it like "10/s" or "600/h"')


def _moment(value: object) -> datetime:
    try:
        when = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        when = None
    if not isinstance(when, date):
        raise ValueError(f"{value!r} is not a date; write 2030-01-31 or 2030-01-31T12:00:00+01:00")
    moment = when if isinstance(when, datetime) else datetime.combine(when, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


Class = Annotated[
    Rank, BeforeValidator(_rank), PlainSerializer(lambda rank: rank.label, when_used="json")
]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(lt=2**32)]
Share = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, le=1)]
Name = Annotated[str, AfterValidator(lambda name: check_name("a name", name))]
TenantName = Annotated[str, AfterValidator(check_tenant)]


class Table(Section):
    """A misspelt key is an error, since a limit that is passed over limits nothing."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(table, dict):
            raise ValueError(f"expected a table with keys of {', '.join(keys)}")
        table = {str(key).replace("-", "_"): value for key, value in table.items()}
        for key in table.keys() - keys:
            near = difflib.get_close_matches(key, keys, n=1)
            advice = f"did you mean {near[0]}?" if near else f"use {', '.join(keys)}"
            raise ValueError(f"{key} is not a key here; {advice}")
        return table


class PlanSettings(Table):
    """The limits of each tenant that has this plan."""

    rank: Class = Field(Rank.PAID, alias="class")
    """Its place in the queue: `premium`, `paid` or `free`."""
    rate: Annotated[tuple[float, float], BeforeValidator(_rate)] | None = None
    """How often it may call `admit`, such as `"10/s"` or `"600/h"`."""
    burst: Annotated[Count, Field(gt=0)] | None = None
    """How many calls it may make at once. Without it, one period's worth of `rate`."""
    concurrency: Annotated[Count, Field(gt=0)] | None = None
    """How many tickets it may have, waiting ones included. One more is refused at once."""
    quotas: dict[Literal["gpu", "host", "disk", "s3", "history"], Size] = Field({})
    """The bytes that it may store in `gpu` (on each device), `host`, `disk`, `s3` and `history`. At
    a tier's quota its least worthy KV moves down or is dropped, and in S3 its oldest goes first. At
    the quota of `history`, a save that would grow one raises `Overloaded`."""
    gate_exempt: bool = False
    """Whether its new sessions pass a closed gate."""

    @model_validator(mode="after")
    def _burst_needs_rate(self) -> Self:
        if self.burst and not self.rate:
            raise ValueError("burst has no effect without rate")
        return self

    def as_plan(self, name: str) -> TenantPlan:
        count, seconds = self.rate or (math.inf, 1.0)
        return TenantPlan(
            name,
            self.rank,
            count / seconds,
            self.burst or count,
            self.concurrency or math.inf,
            dict(self.quotas.items()),
            self.gate_exempt,
        )


class TenantSettings(Table):
    """One tenant's plan."""

    plan: str
    """The name of a table in `plans`."""
    expires: Annotated[datetime, BeforeValidator(_moment)] | None = None
    """A date or a time, in UTC unless it has an offset; a date means its start. From then on the
    tenant has `default_plan`. With none, `admit` raises `PermissionDenied`, and its histories and
    KV stay within reach."""

    @property
    def expires_at(self) -> float:
        return self.expires.timestamp() if self.expires else math.inf
