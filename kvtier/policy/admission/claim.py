"""One request for a slot, from its arrival to its end."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kvtier.policy.admission.rules import Rank


class SlotRequest(NamedTuple):
    """What a caller asks for."""

    tenant: str
    session: str
    model: str
    tokens: int
    output_tokens: int = 0
    """0 if the caller does not know."""
    rank: Rank | None = None
    has_images: bool = False
    is_returning: bool = False
    """Whether the session exists already."""
    token_bytes: float = 0.0
    state_bytes: float = 0.0


class Advice(NamedTuple):
    step: int = 0
    max_output_tokens: int | None = None
    max_context_tokens: int | None = None
    features_off: tuple[str, ...] = ()


class Refusal(NamedTuple):
    reason: str
    message: str
    retry_after: float


class ClaimState(Enum):
    WAITING = auto()
    HELD = auto()
    OVER = auto()


@dataclass(eq=False, slots=True)
class Claim:
    request: SlotRequest
    """With the model that it was routed to, and cut to the advice."""
    rank: Rank
    advice: Advice
    arrived_at: float
    state: ClaimState = ClaimState.WAITING
    tokens: int = 0
    """What it holds, or waits for."""
    more_tokens: int = 0
    """What it waits to grow by."""
    grown_tokens: int = 0
    """What it has grown by, beyond what its request said."""
    refusal: Refusal | None = None
    """Why it is over, or why it did not grow."""
    order: tuple[int, float, int] = (0, 0.0, 0)
    """Its band, the time by which it is ranked there, and a tie-break."""
    queued_at: float = 0.0
    gives_up_at: float = 0.0
    """When its caller will stop waiting. Only estimates go by it."""
    granted_at: float = 0.0
    served_seconds: float = 0.0
    """Before it last gave way."""
    asked_at: float | None = None
    """When it was asked to yield."""
    is_aged: bool = False
    """It got in by its age, so it is never asked to yield."""
    is_timed: bool = True
    """Whether all of its service was seen."""
    place: int = 0
    wait_seconds: float = 0.0

    @property
    def as_grown(self) -> SlotRequest:
        """The request, as if it had asked for all its output from the start."""
        return self.request._replace(output_tokens=self.request.output_tokens + self.grown_tokens)
