"""What the learned policy's signals are worth to a model that has seen the whole trace first.

It has no cold start and far more training than a daemon can afford. With several folds, each
request is ranked by a model that was fitted to the other folds, so none is told its own return.
With one, the model is judged on what it was fitted to, and gains by remembering some of that.
"""

from collections.abc import Sequence

import numpy as np

from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.simulator.replay import Replay
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.ages import Floats, Ints
from kvtier.policy.eviction.learned.features import FIRST_TRAIT, LENGTH_TRAITS
from kvtier.policy.eviction.learned.hazard import Hazard
from kvtier.policy.eviction.learned.mixture import BATCH_ROWS, Mixture, Singles
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.eviction.learned.sample import Bytes, RequestSample
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex

FOLDS = 5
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

    def __init__(self, requests: Sequence[TraceRequest], block_tokens: int, folds: int) -> None:
        super().__init__()
        self._models = [Hazard() for _ in range(folds)]
        tiers = make_tier_states([("host", 0)])
        policy = LearnedPolicy(tiers, Costs(), PolicySettings())
        policy.reuse.hazard = self
        replay = Replay(PlacementIndex(tiers, policy), block_tokens, block_bytes=1)
        for request in requests:
            replay.save(request, replay.known(request), b"request", request.at)
        whole = policy.reuse.sample
        for fold, model in enumerate(self._models if whole else ()):
            # Widely shared chunks have no traits to deal them out by, so every model learns those.
            is_held_out = (self._folds(whole.features) == fold) & (folds > 1)
            sample = whole.without(is_held_out & (whole.features[:, FIRST_TRAIT] > 0))
            intervals = sample.intervals(requests[-1].at)
            for _ in range(_ROUNDS):
                list(model.factors.refit(intervals))
            model.mixture = _Committee(sample, requests[-1].at)
            self.factors = model.factors

    def train(self, sample: RequestSample, now: float) -> None:
        pass

    def rates(self, rows: Bytes, bins: int) -> Floats:
        rates, folds = np.empty((bins, len(rows))), self._folds(rows)
        for fold in set(folds.tolist()):
            rates[:, folds == fold] = self._models[fold].rates(rows[folds == fold], bins)
        return rates

    def rates_of(self, features: bytes, first: int, bins: int) -> Floats:
        fold = self._folds(np.frombuffer(features, np.uint8)[None])[0]
        rates: Floats = self._models[fold].rates_of(features, first, bins)
        return rates

    def _folds(self, rows: Bytes) -> Ints:
        """By the request's own lengths, which are the same whatever has been evicted."""
        folds: Ints = rows[:, LENGTH_TRAITS].sum(axis=1, dtype=np.intp) % len(self._models)
        return folds
