"""The reuse hazard: reuses per second, by idle age and features, and what a chunk is worth by it.

`Factors` is cautious, and sound where reuses are few. `Mixture` is sharper, and noisier. The hazard
is the geometric mean of the two. The mixture counts only while the factors see a pattern, so
traffic without one is ranked by age alone, and pays nothing for the network.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvtier.policy.eviction.ages import (
    BINS,
    BINS_PER_OCTAVE,
    EDGES,
    MAX_AGE_SECONDS,
    OCTAVES,
    WIDTHS,
    Floats,
    octave_of,
)
from kvtier.policy.eviction.learned.factors import Factors
from kvtier.policy.eviction.learned.features import EXPECTED, FIRST_TRAIT, OWN
from kvtier.policy.eviction.learned.mixture import Mixture, Singles
from kvtier.policy.eviction.learned.sample import Bytes, RequestSample, suits_mixture
from kvtier.policy.state import State, reading

_VERSION = 2
_EDGES: list[float] = EDGES.tolist()
# This favours nearer horizons a little, so that of two chunks with one hazard the older goes.
_HORIZON_SECONDS = EDGES[1:] * 1e-3
# Room is looked at again only after some requests, so it is held for at least as long as they take.
_HOLD_REQUESTS = 8
_TIMED_REQUESTS = 64
# The mixture's say grows to its full half over these steps.
_WARM_STEPS = 100
# It takes a step after each request at first, and waits one request more after each so many steps.
_STEPS_PER_PACE = 300
_SLOWEST_PACE = 16
# A faster pace than that is kept to a step in this time, with so much saved up for a burst.
_STEP_SECONDS, _BURST_SECONDS = 0.1, 5.0


class ReuseForecast(NamedTuple):
    """For each of several idle chunks (rows), by the end of each age bin (columns)."""

    chance: Floats
    """That it has been used again."""
    held_seconds: Floats
    """How long it is expected to have been held, from now until that use or the bin's end."""


class Hazard:
    def __init__(self) -> None:
        self.factors = Factors()
        self.mixture = Mixture()
        self._fit: Iterator[None] = iter(())
        self._fit_due = 0
        self._uses_since_step = 0
        self._stepped_until = -math.inf
        self._request_times: deque[float] = deque(maxlen=_TIMED_REQUESTS)
        self._extra_seconds = _HORIZON_SECONDS

    def forecast(self, features: bytes, ages_seconds: Floats) -> ReuseForecast:
        """`features` has those of each chunk, end to end."""
        ages = np.minimum(np.maximum(ages_seconds, 0), MAX_AGE_SECONDS)
        rates = self.rates(np.frombuffer(features, np.uint8).reshape(len(ages), -1), BINS).T
        ahead = np.minimum(np.maximum(EDGES[1:] - ages[:, None], 0), WIDTHS)
        chance = -np.expm1((rates * -ahead).cumsum(axis=1))
        by_bin = chance.copy()
        by_bin[:, 1:] -= chance[:, :-1]
        return ReuseForecast(chance, (by_bin / rates).cumsum(axis=1))

    def best_rates(self, features: bytes, ages_seconds: Floats) -> Floats:
        """Hits per second held, if each chunk is held for as long as is best."""
        ages = np.minimum(np.maximum(ages_seconds, 0), MAX_AGE_SECONDS)
        rows = np.frombuffer(features, np.uint8).reshape(len(ages), -1)
        bins = self._bins(float(ages.max()), int(rows[:, 1 + EXPECTED].max()))
        ahead = np.maximum(ages - EDGES[1 : bins + 1, None], -WIDTHS[:bins, None])
        np.minimum(ahead, 0, out=ahead)
        by_horizon = _by_horizon(self.rates(rows, bins), ahead, self._extra_seconds[:bins, None])
        best: Floats = by_horizon.max(axis=0)
        return best

    def best_rate(self, features: bytes, age_seconds: float) -> float:
        """`best_rates` for one chunk, in fewer steps."""
        age = min(max(age_seconds, 0.0), MAX_AGE_SECONDS)
        first, bins = bisect_right(_EDGES, age) - 1, self._bins(age, features[1 + EXPECTED])
        rates = self.rates_of(features, first, bins)
        ahead = -WIDTHS[first:bins]
        ahead[0] = age - _EDGES[first + 1]
        return float(np.maximum.reduce(_by_horizon(rates, ahead, self._extra_seconds[first:bins])))

    @property
    def _is_mixing(self) -> bool:
        return self.factors.has_pattern and self.mixture.steps > 0

    def _bins(self, age_seconds: float, expected: int) -> int:
        """Those that can hold the best horizon. Past all that is known, the rate falls."""
        octaves = max(self.factors.known_octaves, octave_of(age_seconds) + 2, expected + 1)
        return min(octaves, OCTAVES) * BINS_PER_OCTAVE

    def rates(self, rows: Bytes, bins: int) -> Floats:
        """Bins run down the rows here, where sums over them are quickest."""
        rates = self.factors.rates(rows, bins)
        if self._is_mixing and (suited := suits_mixture(rows)).any():
            blended = self._blend(rates, self.mixture.rates(rows[:, FIRST_TRAIT:], 0, bins))
            np.copyto(rates, blended, where=suited)
        return rates

    def rates_of(self, features: bytes, first: int, bins: int) -> Floats:
        """`rates` for one chunk, from the bin `first` on."""
        rates = self.factors.rates_of(features)[first:bins]
        is_suited = features[0] == OWN and features[FIRST_TRAIT] and not features[1 + EXPECTED]
        if is_suited and self._is_mixing:
            traits = np.frombuffer(features, np.uint8)[None, FIRST_TRAIT:]
            return self._blend(rates, self.mixture.rates(traits, first, bins)[:, 0])
        return rates

    def _blend(self, rates: Floats, mixed: Singles) -> Floats:
        """Where the mixture is all but sure that nothing comes, it may still be wrong."""
        ratios = np.maximum(mixed / rates, 1e-3)
        blended: Floats = rates * ratios ** (min(self.mixture.steps / _WARM_STEPS, 1) / 2)
        return blended

    def note_request(self, now: float) -> None:
        times = self._request_times
        times.append(now)
        if len(times) == _TIMED_REQUESTS:
            each_seconds = min(max(now - times[0], 0), MAX_AGE_SECONDS) / _TIMED_REQUESTS
            self._extra_seconds = _HORIZON_SECONDS + _HOLD_REQUESTS * each_seconds
        self._uses_since_step += 1

    def train(self, sample: RequestSample, now: float) -> None:
        """Do one step of a fit, so that no single use takes long."""
        if next(self._fit, True) and sample.count >= self._fit_due and sample.count:
            self._fit_due = sample.count + 16 + len(sample) // 8
            self._fit = self.factors.refit(sample.intervals(now))
        if self.factors.has_pattern and sample and self._is_step_due(now):
            self._uses_since_step = 0
            self._stepped_until = min(max(self._stepped_until, now - _BURST_SECONDS), now)
            self._stepped_until += _STEP_SECONDS
            self.mixture.learn(sample, now)

    def _is_step_due(self, now: float) -> bool:
        uses = self._uses_since_step
        is_early = uses > self.mixture.steps // _STEPS_PER_PACE and self._stepped_until <= now
        return is_early or uses >= _SLOWEST_PACE

    def dump(self) -> State:
        mixture = {"mixture": self.mixture.dump()} if self.mixture.steps else {}
        return {"version": _VERSION, **self.factors.dump(), **mixture}

    def load(self, state: object) -> None:
        """What an earlier run learned becomes the prior, which new evidence overrides."""
        factors, mixture = Factors(), Mixture()
        with reading("reuse rates", state, _VERSION) as saved:
            factors.load(saved)
            if "mixture" in saved:
                mixture.load(saved["mixture"])
        self.factors, self.mixture, self._fit = factors, mixture, iter(())


def _by_horizon(rates: Floats, ahead: Floats, extra_seconds: Floats) -> Floats:
    """Hits per second held until the end of each bin. `ahead` is minus the time left in each."""
    ahead *= rates
    lost = np.expm1(np.add.accumulate(ahead))
    held = np.negative(lost)
    held[1:] += lost[:-1]
    held /= rates
    ratios: Floats = lost / (-extra_seconds - np.add.accumulate(held))
    return ratios
