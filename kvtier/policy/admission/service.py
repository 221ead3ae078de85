"""Learns how long a slot is held, from a request's prompt and expected output."""

from collections import deque
from collections.abc import Sequence
from operator import mul

import numpy as np
from numpy.typing import NDArray

from kvtier.policy.admission.claim import SlotRequest

Floats = NDArray[np.float64]

_SAMPLES = 512
_FEW = 16
# Seconds for each of `terms`, of a mid-sized model on a GPU. The first release rescales them.
_PRIOR = (0.1, 1e-4, 0.03, 5.0)
_LEAST_SECONDS = 1e-4


def terms(request: SlotRequest) -> tuple[float, float, float, float]:
    return 1.0, request.tokens, request.output_tokens, float(not request.output_tokens)


class ServiceTimes:
    def __init__(self) -> None:
        self.count = 0
        self.weights: Floats = np.array(_PRIOR)
        """The mean seconds are these times the `terms`."""
        self.ratios: Floats = np.ones(1)
        """What recent requests took, over what the weights say. Sorted."""
        self.mean_seconds = 1.0
        self._samples: deque[tuple[float, ...]] = deque(maxlen=_SAMPLES)

    @property
    def is_learned(self) -> bool:
        return self.count >= _FEW

    def expected(self, requests: Sequence[SlotRequest]) -> Floats:
        rows = np.array([terms(request) for request in requests]).reshape(-1, len(_PRIOR))
        seconds: Floats = np.maximum(rows @ self.weights, _LEAST_SECONDS)
        return seconds

    def of(self, request: SlotRequest) -> float:
        seconds: float = sum(map(mul, terms(request), self.weights.tolist()))
        return max(seconds, _LEAST_SECONDS)

    def observe(self, request: SlotRequest, seconds: float) -> None:
        self._samples.append((*terms(request), max(seconds, _LEAST_SECONDS)))
        self.count += 1
        if self.count < _FEW or self.count % _FEW == 0:
            self._fit()

    def _fit(self) -> None:
        samples = np.array(self._samples)
        rows, seconds = samples[:, :-1], samples[:, -1]
        weights = np.array(_PRIOR)
        if len(samples) >= _FEW:
            weights *= np.median(seconds / (rows @ weights))
            # Errors count relative to the larger of the two times, so that no outlier can rule.
            for _ in range(2):
                scale = 1 / np.maximum(seconds, rows @ weights)
                weights = non_negative_fit(rows * scale[:, None], seconds * scale)
        ratios = np.sort(seconds / np.maximum(rows @ weights, _LEAST_SECONDS))
        mean = np.minimum(ratios, 20 * np.median(ratios)).mean()
        self.weights, self.ratios = weights * mean, ratios / mean
        self.mean_seconds = float((rows @ self.weights).mean())


def non_negative_fit(rows: Floats, values: Floats) -> Floats:
    norms = np.linalg.norm(rows, axis=0)
    kept = norms > 0
    while True:
        weights = np.zeros(len(norms))
        weights[kept] = np.linalg.lstsq(rows[:, kept] / norms[kept], values, rcond=1e-9)[0]
        if weights.min() >= 0:
            weights[kept] /= norms[kept]
            return weights
        kept[weights.argmin()] = False
