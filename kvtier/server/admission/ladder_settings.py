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
    recover: _Load | None = None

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

    def as_step(self) -> StepRule:
        return replace(super().as_step(), ranks=self.classes)


class _CutFree(_Step):
    levels = 1.0, 0.8
    share: Share = 0.5

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.share)


class _ShortenRetention(_ForClasses):
    levels = 1.1, 0.82
    idle: Seconds = 300.0
    tiers: tuple[Literal["gpu", "host", "disk"], ...] = ("gpu", "host")

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.idle, names=self.tiers)


class _PreemptSooner(_Step):
    levels = 1.2, 0.84
    after: Seconds = 0.5

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.after)


class _CapOutput(_ForClasses):
    levels = 1.35, 0.86
    tokens: _Tokens

    def as_step(self) -> StepRule:
        return replace(super().as_step(), amount=self.tokens)


class _CapContext(_CapOutput):
    levels = 1.5, 0.88


class _FeaturesOff(_ForClasses):
    levels = 1.65, 0.9
    features: Annotated[tuple[Name, ...], Field(min_length=1)]

    def as_step(self) -> StepRule:
        return replace(super().as_step(), names=self.features)


class _FallbackModel(Table):
    name: Name
    classes: frozenset[Class] = frozenset((Rank.PAID, Rank.FREE))
    max_context_tokens: _Tokens | None = None
    images: bool = False
    replaces: frozenset[Name] = frozenset()


class _Fallback(_Step):
    levels = 1.8, 0.92
    models: Annotated[tuple[_FallbackModel, ...], Field(min_length=1)]

    def as_step(self) -> StepRule:
        models = tuple(
            Fallback(it.name, it.classes, it.max_context_tokens or math.inf, it.images, it.replaces)
            for it in self.models
        )
        return replace(super().as_step(), models=models)


class _CloseGate(_ForClasses):
    levels = 2.0, 0.95
    classes: frozenset[Class] = frozenset(Rank)
    refill_below: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.8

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
