"""Policies by name, and what the daemon asks of whichever it runs."""

from collections.abc import Sequence

from kvtier.core.errors import InvalidArgument
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.base import Policy
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.eviction.lru import LruPolicy
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.eviction.threshold import ThresholdPolicy
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.state import State

POLICIES = ("learned", "lru", "threshold")


def make_policy(
    name: str,
    tiers: Sequence[TierState],
    costs: Costs | None = None,
    settings: PolicySettings | None = None,
) -> Policy:
    if name == "lru":
        return LruPolicy(tiers, costs)
    if name not in POLICIES:
        raise InvalidArgument(f"policy {name!r} is not one of {', '.join(POLICIES)}")
    kind = LearnedPolicy if name == "learned" else ThresholdPolicy
    return kind(tiers, costs or Costs(), settings or PolicySettings())


def idle_seconds(policy: Policy, chunk: Chunk) -> float | None:
    """How long after `used_at` the chunk should leave a scarce tier. None means never."""
    if isinstance(policy, LearnedPolicy | ThresholdPolicy):
        return policy.idle_seconds(chunk)
    return None


def dump_learning(policy: Policy) -> State | None:
    """What the policy has learned, if it is one that learns."""
    return policy.reuse.hazard.dump() if isinstance(policy, LearnedPolicy) else None


def load_learning(policy: Policy, state: object) -> None:
    """Raises `DamagedState` or `NewerState`, and then leaves the policy as it was."""
    if isinstance(policy, LearnedPolicy):
        policy.reuse.hazard.load(state)


def expires_at(policy: Policy, chunk: Chunk) -> float | None:
    """When the chunk should leave every tier, even with room to spare. None means never."""
    return policy.expires_at(chunk) if isinstance(policy, ThresholdPolicy) else None
