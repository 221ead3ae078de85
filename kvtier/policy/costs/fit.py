"""Fits seconds as `p·x + q·y` to the latest timings, for positive p and q."""

import math
from collections import deque

import numpy as np

from kvtier.policy.eviction.ages import Floats

_WINDOW = 64
# In timings. The prior only settles what timings of one size can't tell apart.
_PRIOR_WEIGHT = 1e-3
# A timing that is off by this share of the prediction counts half.
_OUTLIER = 0.3
_SUCCESSORS = 4


class Fit:
    # A fit costs as much as several restores, so it stands until this share of the timings is new.
    _STALE_SHARE = 0.25

    def __init__(self) -> None:
        self.timings: deque[tuple[float, float, float]] = deque(maxlen=_WINDOW)
        self._solved: dict[tuple[float, float], tuple[float, float]] = {}
        self._unfitted = 0

    def observe(self, x: float, y: float, seconds: float) -> None:
        """A timing that no clock could have given is ignored."""
        if 1e-9 < seconds < 1e6 and 0 < x < 1e20 and 0 < y < 1e20:
            self.timings.append((x, y, seconds))
            self._unfitted += 1
            if self._unfitted > self._STALE_SHARE * len(self.timings):
                self._unfitted = 0
                self._solved.clear()

    def terms(self, prior: tuple[float, float]) -> tuple[float, float]:
        if not self.timings:
            return prior
        if prior not in self._solved:
            self._solved[prior] = self._solve(prior)
        return self._solved[prior]

    def _usable(self) -> Floats:
        return np.array(self.timings)

    def _solve(self, prior: tuple[float, float]) -> tuple[float, float]:
        """Reweighted least squares on the relative error, in multiples of the prior."""
        timings = self._usable()
        parts, seconds = timings[:, :2] * prior, timings[:, 2]
        scale = math.exp(np.median(np.log(seconds / parts.sum(axis=1))))
        parts *= scale
        multiples = np.ones(2)
        for _ in range(8):
            predicted = parts @ multiples
            rows, ratios = parts / predicted[:, None], seconds / predicted
            weighted = rows.T / (1 + (np.log(ratios) / _OUTLIER) ** 2) / np.maximum(ratios, 1)
            pull = _PRIOR_WEIGHT / np.maximum(multiples, 1) ** 2
            normal, target = weighted @ rows + np.diag(pull), weighted @ ratios + pull
            multiples = np.linalg.solve(normal, target)
            if multiples.min() < 1e-6:
                kept = int(multiples.argmax())
                multiples = np.full(2, 1e-6)
                multiples[kept] = target[kept] / normal[kept, kept]
        return float(prior[0] * scale * multiples[0]), float(prior[1] * scale * multiples[1])


class PrefillFit(Fit):
    """x is a prefill's tokens. A chat's many short ones are mostly the overhead of a call."""

    _STALE_SHARE = 0.0

    def observe(self, x: float, y: float, seconds: float) -> None:
        timings = self.timings
        if len(timings) == _WINDOW:
            # A long timing makes way only for others of about its length.
            sizes = np.array([timing[0] for timing in timings])
            successors = np.triu(2 * sizes >= sizes[:, None], 1).sum(axis=1)
            del timings[int((successors >= _SUCCESSORS).argmax())]
        super().observe(x, y, seconds)

    def _usable(self) -> Floats:
        """Less the overhead: where a line from the short timings to the long ones starts."""
        timings = np.array(sorted(self.timings))
        tokens, _, seconds = np.median(timings[: len(timings) // 3 + 1], axis=0)
        longer = timings[timings[:, 0] >= 4 * tokens]
        slopes = (longer[:, 2] - seconds) / (longer[:, 0] - tokens)
        if not len(slopes) or (slope := np.median(slopes)) <= 0:
            return timings
        overhead = max(seconds - slope * tokens, 0.0)
        if (is_telling := timings[:, 2] > 2 * overhead).any():
            timings = timings[is_telling] - (0, 0, overhead)
        return timings
