"""What the learned policy's signals are worth to a model that has seen the whole trace first.

It has no cold start and no limit on training, and is judged on the very returns that it was fitted
to. So a daemon, which learns as it goes, can't be expected to do better with those signals.
"""

from collections.abc import Sequence

import numpy as np

from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.simulator.replay import Replay
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.learned.hazard import Hazard
from kvtier.policy.eviction.learned.mixture import BATCH_ROWS, Mixture, Singles
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.eviction.learned.sample import Bytes, RequestSample
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex

_ROUNDS = 12
_NETWORKS = 3
_EPOCHS = 30


class _Committee(Mixture):
    def __init__(self, sample: RequestSample, now: float) -> None:
        super().__init__()
        self._members = [Mixture(seed) for seed in range(_NETWORKS)]
        self.steps = _EPOCHS * len(sample) // BATCH_ROWS
        for member in self._members:
            for _ in range(self.steps):
                member.learn(sample, now)

    def rates(self, traits: Bytes, first: int, bins: int) -> Singles:
        rates: Singles = np.mean([it.rates(traits, first, bins) for it in self._members], axis=0)
        return rates


class Hindsight(Hazard):
    """Learns from a replay in which nothing is evicted, and never again."""

    def __init__(self, requests: Sequence[TraceRequest], block_tokens: int) -> None:
        super().__init__()
        tiers = make_tier_states([("host", 0)])
        policy = LearnedPolicy(tiers, Costs(), PolicySettings())
        policy.reuse.hazard = self
        replay = Replay(PlacementIndex(tiers, policy), block_tokens, block_bytes=1)
        for request in requests:
            replay.save(request, replay.known(request), b"request", request.at)
        if sample := policy.reuse.sample:
            intervals = sample.intervals(requests[-1].at)
            for _ in range(_ROUNDS):
                list(self.factors.refit(intervals))
            self.mixture = _Committee(sample, requests[-1].at)

    def train(self, sample: RequestSample, now: float) -> None:
        pass
