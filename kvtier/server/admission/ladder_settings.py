"""The tables [ladder.STEP]."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from kvtier.core.limits import MAX_TOKENS
from kvtier.policy.admission.rules import Fallback, Rank, StepKind, StepRule
from kvtier.server.admission.plan_settings import Class, Count, Name, Share, Table
from kvtier.server.config.values import Seconds

_Load = Annotated[float, Field(gt=0, le=100, strict=True)]
_Tokens = Annotated[Count, Field(gt=0, le=MAX_TOKENS)]
# For a trigger that is given without a recovery level.
_RECOVERY_SHARE = 0.8


class _Step(Table):
    # Every recovery level is below 1, so a step ends only when all demand fits again.
    levels: ClassVar[tuple[float, float]]
    trigger: _Load | None = None
    """The load at which the step comes on."""
    recover: _Load | None = None
    """The load below which it goes off."""

    @model_validator(mode="after")
    def _has_a_gap(self) -> Self:
        step = self.as_step()
        if step.recover >= step.trigger:
            raise ValueError(f"recover must be below trigger, which is {step.trigger:g}")
        return self

    def as_step(self) -> StepRule:
        trigger = self.trigger or self.levels[0]
        return StepRule(trigger, self.recover or min(self.levels[1], trigger * _RECOVERY_SHARE))


class _ForClasses(_Step):
    classes: frozenset[Class] = frozenset((Rank.PAID, Rank.FREE))
    """The priority classes that it applies to."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), ranks=self.classes)


class _CutFree(_Step):
    """Cuts the rate, the concurrency, and the gpu and host quotas of free plans."""

    levels = 1.0, 0.8
    share: Share = 0.5
    """The share that they keep."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.share)


class _ShortenRetention(_ForClasses):
    """Moves idle KV out of the fast tiers, while any model has this step on."""

    levels = 1.1, 0.82
    idle: Seconds = 300.0
    """How long KV may be idle."""
    tiers: tuple[Literal["gpu", "host", "disk"], ...] = ("gpu", "host")
    """The tiers that it leaves; `disk` may be added."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.idle, names=self.tiers)


class _PreemptSooner(_Step):
    """Asks lower classes to yield sooner."""

    levels = 1.2, 0.84
    after: Seconds = 0.5
    """The most that `yield_after` may be."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.after)


class _CapOutput(_ForClasses):
    """Limits the length of replies, through `ticket.max_output_tokens`."""

    levels = 1.35, 0.86
    tokens: _Tokens
    """The limit."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.tokens)


class _CapContext(_CapOutput):
    """Limits the length of prompts, through `ticket.max_context_tokens`."""

    levels = 1.5, 0.88


class _FeaturesOff(_ForClasses):
    """Turns costly features off, through `ticket.features_off`."""

    levels = 1.65, 0.9
    features: Annotated[tuple[Name, ...], Field(min_length=1)]
    """Names of your choice. The gateway removes the request's fields of these names."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), names=self.features)


class _FallbackModel(Table):
    """A model that may stand in. Write each as an entry of an array of tables."""

    name: Name
    """The name under which its workers report their capacity."""
    classes: frozenset[Class] = frozenset((Rank.PAID, Rank.FREE))
    """The priority classes that may be sent to it."""
    max_context_tokens: _Tokens | None = None
    """The longest request that it takes."""
    images: bool = False
    """Whether it takes images."""
    replaces: frozenset[Name] = frozenset()
    """The models that it stands in for. Without any, it stands in for all."""


class _Fallback(_Step):
    """Sends a request that would wait to another model, through `ticket.model`."""

    levels = 1.8, 0.92
    models: Annotated[tuple[_FallbackModel, ...], Field(min_length=1)]
    """The request gets the first of these that suits it and whose workers report room."""

    def as_step(self) -> StepRule:
        models = tuple(
            Fallback(it.name, it.classes, it.max_context_tokens or math.inf, it.images, it.replaces)
            for it in self.models
        )
        return replace(super().as_step(), models=models)


class _CloseGate(_ForClasses):
    """Refuses new sessions. No gate ever stops a session that exists."""

    levels = 2.0, 0.95
    classes: frozenset[Class] = frozenset(Rank)
    """The priority classes that it applies to."""
    refill_below: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.8
    """New sessions still pass while nobody waits and less than this share of the capacity is held.
    Otherwise the workers would idle as conversations end."""

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.refill_below)


class LadderSettings(Table):
    cut_free: _CutFree | None = None
    shorten_retention: _ShortenRetention | None = None
    preempt_sooner: _PreemptSooner | None = None
    cap_output: _CapOutput | None = None
    cap_context: _CapContext | None = None
    features_off: _FeaturesOff | None = None
    fallback: _Fallback | None = None
    close_gate: _CloseGate | None = _CloseGate()

    @field_validator("*", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value

    @property
    def steps(self) -> dict[StepKind, StepRule]:
        tables = {kind: getattr(self, kind.label) for kind in StepKind}
        return {kind: table.as_step() for kind, table in tables.items() if table is not None}
