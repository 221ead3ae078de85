"""Which steps of the degradation ladder are on, and what they advise."""

from collections.abc import Iterator, Mapping

from kvtier.policy.admission.claim import Advice, SlotRequest
from kvtier.policy.admission.rules import Rank, StepKind, StepRule


class Ladder:
    """A step comes on at its trigger, and goes off after a while below its recovery level."""

    def __init__(self) -> None:
        self.on: dict[StepKind, StepRule] = {}
        self.ups = self.downs = 0
        self._high_at: dict[StepKind, float] = {}
        """When the load was last above each step's recovery level."""

    @property
    def step(self) -> int:
        return int(max(self.on, default=0))

    def update(
        self, steps: Mapping[StepKind, StepRule], load: float, now: float, recovery_seconds: float
    ) -> None:
        on = {}
        for kind, step in steps.items():
            if load > step.recover:
                self._high_at[kind] = now
            if load >= step.trigger or (
                kind in self.on and now - self._high_at[kind] < recovery_seconds
            ):
                on[kind] = step
        self.ups += len(on.keys() - self.on.keys())
        self.downs += len(self.on.keys() - on.keys())
        self.on = on

    def on_for(self, kind: StepKind, rank: Rank) -> StepRule | None:
        step = self.on.get(kind)
        return step if step is not None and rank in step.ranks else None

    def advice(self, rank: Rank) -> Advice:
        output, context, features = (
            self.on_for(kind, rank)
            for kind in (StepKind.CAP_OUTPUT, StepKind.CAP_CONTEXT, StepKind.FEATURES_OFF)
        )
        return Advice(
            self.step,
            int(output.amount) if output else None,
            int(context.amount) if context else None,
            features.names if features else (),
        )

    def fallbacks(self, request: SlotRequest, rank: Rank) -> Iterator[str]:
        """The models that could serve in place of the one wished for, best first."""
        step = self.on.get(StepKind.FALLBACK)
        for model in step.models if step else ():
            if (
                model.name != request.model
                and rank in model.ranks
                and request.tokens + request.output_tokens <= model.max_context_tokens
                and (model.has_images or not request.has_images)
                and (not model.replaces or request.model in model.replaces)
            ):
                yield model.name


def cut_to(request: SlotRequest, advice: Advice) -> SlotRequest:
    """The request as it is once its caller has followed the advice."""
    output = min(request.output_tokens, advice.max_output_tokens or request.output_tokens)
    tokens = min(request.tokens, advice.max_context_tokens or request.tokens)
    return request._replace(tokens=tokens, output_tokens=output)
