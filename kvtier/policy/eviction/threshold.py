"""The classic rule, as a baseline.

Keep if briefly idle; drop if large and cheap to recompute; swap until long idle; then drop.
"""

from collections.abc import Sequence

from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.lru import LruPolicy, Stamp
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import Chunk, TierState


class _Stamp(Stamp):
    """With the rule's verdict on the prompt."""

    is_dropped: bool


class ThresholdPolicy(LruPolicy):
    """Space is found as in LRU. The rule decides what is written down, and what has expired."""

    def __init__(self, tiers: Sequence[TierState], costs: Costs, settings: PolicySettings) -> None:
        super().__init__(tiers, costs)
        self._prefill = costs.prefill
        self._settings = settings

    def _stamp(self, chain: Sequence[Chunk], use: Use) -> Stamp:
        stamp = _Stamp(next(self._serial))
        seconds = self._prefill(chain[0].info.namespace).seconds(0, use.tokens)
        stamp.is_dropped = (
            use.tokens >= self._settings.large_tokens and seconds <= self._settings.cheap_seconds
        )
        return stamp

    def wants(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        if tier.name in ("gpu", "host"):
            return now < self.expires_at(chunk)
        return not _is_dropped(chunk) and now < self.expires_at(chunk)

    def idle_seconds(self, chunk: Chunk) -> float:
        return self._settings.keep_seconds

    def expires_at(self, chunk: Chunk) -> float:
        """When the rule drops the chunk from every tier."""
        settings = self._settings
        return chunk.used_at + (
            settings.keep_seconds if _is_dropped(chunk) else settings.swap_seconds
        )


def _is_dropped(chunk: Chunk) -> bool:
    return chunk.state is not None and chunk.state.is_dropped
