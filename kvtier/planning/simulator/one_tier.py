"""Simulates one tier, in which each block takes one slot and every token costs the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.simulator.belady import belady_hits
from kvtier.planning.simulator.replay import Replay
from kvtier.policy.eviction.factory import make_policy
from kvtier.policy.eviction.learned.hazard import Hazard
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex


@dataclass(frozen=True)
class Hits:
    policy: str
    capacity_blocks: int
    input_tokens: int
    by_request: list[int]
    """The tokens that each request hit."""

    @property
    def hit_tokens(self) -> int:
        return sum(self.by_request)

    @property
    def hit_ratio(self) -> float:
        return self.hit_tokens / max(self.input_tokens, 1)


def simulate_one_tier(
    requests: Sequence[TraceRequest],
    policy: str,
    block_tokens: int,
    capacity_blocks: int,
    hazard: Hazard | None = None,
) -> Hits:
    """`policy` is one of the daemon's, or "belady". "learned" starts from `hazard`, if given."""
    if policy == "belady":
        found = belady_hits(requests, capacity_blocks)
    else:
        found = _replay(requests, policy, block_tokens, capacity_blocks, hazard)
    tokens = [
        min(blocks * block_tokens, request.input_tokens)
        for blocks, request in zip(found, requests, strict=True)
    ]
    return Hits(policy, capacity_blocks, sum(request.input_tokens for request in requests), tokens)


def _replay(
    requests: Sequence[TraceRequest],
    name: str,
    block_tokens: int,
    capacity_blocks: int,
    hazard: Hazard | None,
) -> list[int]:
    tiers = make_tier_states([("host", capacity_blocks)])
    policy = make_policy(name, tiers)
    if hazard is not None and isinstance(policy, LearnedPolicy):
        policy.reuse.hazard = hazard
    replay = Replay(PlacementIndex(tiers, policy), block_tokens, block_bytes=1)
    found = []
    for request in requests:
        # Only leaves go, so every chunk that is in the index is on the tier.
        chain = replay.known(request)
        found.append(len(chain))
        # A policy counts a restore and its save as one request, so here the save stands for both.
        replay.save(request, chain, b"request", request.at)
        new = chain[found[-1] :]
        if replay.admit_all(new, tiers[0], request.at) < len(new):
            replay.placement.prune(chain[-1])
    return found
