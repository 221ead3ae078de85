"""The reuse hazard as a product of factors.

It is a base rate per age bin, times a factor per feature value, times another per feature value
and age octave. Each has a gamma prior, whose strength is estimated too: where the counts differ
by no more than chance, the factors stay at 1 and the base falls with age. That ranks as LRU does.
"""

from collections.abc import Iterator, Mapping
from operator import add
from typing import Any

import numpy as np

from kvtier.policy.eviction.ages import (
    BINS,
    BINS_PER_OCTAVE,
    EDGES,
    OCTAVE_OF_BIN,
    OCTAVES,
    WIDTHS,
    Floats,
    Ints,
    bins_of,
)
from kvtier.policy.eviction.learned.features import (
    EXPECTED,
    FIRST_TRAIT,
    KINDS,
    NAMES,
    OWN,
    SCALES,
    VALUES,
)
from kvtier.policy.eviction.learned.sample import Bytes, IdleIntervals
from kvtier.policy.state import State

# The priors' strengths, in reuses.
_MIN_STRENGTH = 10.0
_MAX_STRENGTH = 1e5
# Once any feature has shown a clear pattern, none is held more strongly than this.
_PATTERN_STRENGTH = 20.0
_SAVED_STRENGTH = 20.0
# Untrained, every bin is as likely to see a reuse, so the oldest chunk is worth least, as in LRU.
_UNTRAINED_PER_BIN = 0.02
# By how many standard deviations counts must be more scattered than chance would make them.
_SIGNIFICANCE = 3.0
_CELLS = KINDS * VALUES
_FIRST_CELLS = np.arange(len(NAMES)) * _CELLS
_KIND_CELLS = [(_FIRST_CELLS + kind * VALUES).tolist() for kind in range(KINDS)]
_STEPS = np.subtract.outer(np.arange(VALUES - 1), np.arange(VALUES - 1))
# How much a value's counts tell of its neighbours': in all, and in one octave.
_NEIGHBOURS = np.where(abs(_STEPS) < 3, [0.3**_STEPS**2, 0.5**_STEPS**2], 0)
_ALONE = np.array([_STEPS == 0] * 2, np.float64)


class Factors:
    def __init__(self) -> None:
        self._base = np.tile(_UNTRAINED_PER_BIN / WIDTHS, (KINDS, 1))
        self._saved_base: Floats | None = None
        self._prior = _untrained_factors()
        self._by_value = np.ones((len(NAMES), _CELLS))
        self._by_octave = np.ones((len(NAMES), _CELLS, OCTAVES))
        self._set_factors(self._prior.copy())
        self.known_octaves = 0
        self._has_pattern = np.zeros((len(NAMES), KINDS), bool)
        self._had_pattern = False
        self.has_pattern = False
        """Whether some feature clearly tells which conversations return."""

    def rates(self, rows: Bytes, bins: int) -> Floats:
        """Reuses per second in whole octaves of age bins (rows), for each row of features."""
        table = self._factors.reshape(-1, OCTAVES)[:, : bins // BINS_PER_OCTAVE]
        cells = rows[:, 1:FIRST_TRAIT] + rows[:, :1] * VALUES + _FIRST_CELLS
        rates: Floats = table[cells.T].prod(axis=0).T.repeat(BINS_PER_OCTAVE, axis=0)
        rates *= self._base.T[:bins, rows[:, 0]]
        return rates

    def rates_of(self, features: bytes) -> Floats:
        """`rates` for one chunk, in far fewer steps."""
        cells = list(map(add, _KIND_CELLS[features[0]], features[1:FIRST_TRAIT]))
        rates: Floats = np.multiply.reduce(self._by_bin.take(cells, axis=0))
        return rates

    def refit(self, intervals: IdleIntervals) -> Iterator[None]:
        """One round of coordinate ascent from the last fit, in steps of a few milliseconds.

        `rates` goes by the last fit until the round is over.
        """
        kinds = intervals.features[:, 0]
        cells = (intervals.features[:, 1:] + kinds[:, None] * VALUES).T
        bins = bins_of(intervals.ages_seconds)
        inside = intervals.ages_seconds - EDGES[bins]
        octaves = OCTAVE_OF_BIN[bins]
        span = int(octaves.max()) + 1
        weighted = np.repeat(intervals.weights[:, None], span, axis=1)
        for feature, cell in enumerate(cells):
            weighted *= self._factors[feature, :, :span][cell]
        yield
        base = self._fit_base(kinds * BINS + bins, inside, weighted, intervals.reused)
        yield
        # `expected` is the reuses that the model expects of each interval in each octave.
        passed = np.tri(BINS, k=-1) * (base * WIDTHS)[:, None, :]
        expected = passed.reshape(KINDS, BINS, OCTAVES, -1).sum(axis=3)[kinds, bins, :span]
        expected[np.arange(len(bins)), octaves] += base[kinds, bins] * inside
        expected *= weighted
        for feature, cell in enumerate(cells):
            if (cell % VALUES).any():
                yield
                seen = _sum(cell * span + octaves, intervals.reused, _CELLS * span)
                change = self._fit_factor(
                    feature, seen.reshape(_CELLS, span), _sum_rows(cell, expected, _CELLS)
                )
                expected *= change[cell]
        self._base = base
        self.has_pattern = self._had_pattern or bool(self._has_pattern[:, OWN].any())
        self.known_octaves = max(self.known_octaves, span)
        self._set_factors(self._prior * self._by_value[:, :, None] * self._by_octave)

    def _set_factors(self, factors: Floats) -> None:
        self._factors = factors
        self._by_bin = factors.reshape(-1, OCTAVES).repeat(BINS_PER_OCTAVE, axis=1)
        """A row for each feature's value. The first feature's rows carry the base rate too."""
        self._by_bin[:_CELLS] *= self._base.repeat(VALUES, axis=0)

    def _fit_base(self, ends: Ints, inside: Floats, weighted: Floats, reused: Floats) -> Floats:
        span = weighted.shape[1]
        ended = _sum_rows(ends, weighted, KINDS * BINS).reshape(KINDS, BINS, span)
        outlived = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended
        octaves = np.minimum(OCTAVE_OF_BIN, span - 1)
        last = weighted[np.arange(len(ends)), octaves[ends % BINS]] * inside
        # In whole bins lived through, as the rates below are per bin.
        exposure = np.maximum(outlived[:, np.arange(BINS), octaves], 0)
        exposure += _sum(ends, last, KINDS * BINS).reshape(KINDS, BINS) / WIDTHS
        seen = _sum(ends, reused, KINDS * BINS).reshape(KINDS, BINS)
        if self._saved_base is not None:
            rates: Floats = (seen + _SAVED_STRENGTH) / (
                exposure + _SAVED_STRENGTH / (self._saved_base * WIDTHS)
            )
            return rates / WIDTHS
        return np.array([_base_rates(*counts) for counts in zip(seen, exposure, strict=True)])

    def _fit_factor(self, feature: int, seen: Floats, expected: Floats) -> Floats:
        """Refit one feature's factors, and return by what each has changed."""
        span = seen.shape[1]
        by_value, by_octave = self._by_value[feature], self._by_octave[feature, :, :span]
        before = by_value[:, None] * by_octave
        plain = expected / before
        near, wide = _NEIGHBOURS if feature < len(SCALES) else _ALONE
        # Many octaves' factors could take up what one value's explains, so that is fitted alone.
        for kind in range(KINDS):
            known = slice(kind * VALUES + 1, (kind + 1) * VALUES)
            if not plain[known].any():
                continue
            counts = seen[known].sum(axis=1), plain[known].sum(axis=1)
            strength = _strength(*counts)
            self._has_pattern[feature, kind] = strength <= _PATTERN_STRENGTH
            limit = _PATTERN_STRENGTH if self._has_pattern[:, kind].any() else _MAX_STRENGTH
            by_value[known] = _shrunk(near @ counts[0], near @ counts[1], min(strength, limit))
            counts = seen[known], plain[known] * by_value[known, None]
            strength = min(_strength(*counts), limit)
            by_octave[known] = _shrunk(wide @ counts[0], wide @ counts[1], strength)
        change: Floats = by_value[:, None] * by_octave / before
        return change

    def dump(self) -> State:
        learned = self._factors / _untrained_factors()
        return {
            "base": [_rounded(row) for row in self._base],
            "factors": [
                [int(feature), int(cell), _rounded(learned[feature, cell])]
                for feature, cell in np.argwhere(abs(learned - 1).max(axis=2) > 0.01)
            ],
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Into new factors, as their prior."""
        base, learned = self._base.copy(), np.ones_like(self._prior)
        # The first version had no kind for chunks that were passed.
        kinds = KINDS if saved["version"] > 1 else KINDS - 1
        base[:kinds] = np.array(saved["base"], np.float64).reshape(kinds, BINS)
        for feature, cell, factors in saved["factors"]:
            learned[feature, cell] = factors
        if not all(((table > 0) & (table < np.inf)).all() for table in (base, learned)):
            raise ValueError("a rate is not positive")
        self._base = self._saved_base = base.clip(1e-15, 1e6)
        self._prior *= learned.clip(1e-3, 1e3)
        self.known_octaves = OCTAVES
        # The prior explains what an earlier run found, so no fit would find that again.
        self.has_pattern = self._had_pattern = bool(abs(np.log(learned[:, :VALUES])).max() > 0.25)
        self._set_factors(self._prior.copy())


def _shrunk(seen: Floats, expected: Floats, strength: float) -> Floats:
    """The ratios of the counts, drawn toward 1."""
    return (seen + strength) / (expected + strength)


def _strength(seen: Floats, expected: Floats) -> float:
    """The inverse variance of the true ratios, from the scatter that chance does not explain."""
    is_counted = np.maximum(seen, expected) >= 3
    seen, expected = seen[is_counted], np.maximum(expected[is_counted], 1)
    scatter = float(((seen - expected) ** 2 / expected).sum())
    excess = scatter - len(seen) - _SIGNIFICANCE * (2 * len(seen) + 2) ** 0.5
    if excess <= 0:
        return _MAX_STRENGTH
    return min(max(float(expected.sum()) / excess, _MIN_STRENGTH), _MAX_STRENGTH)


def _base_rates(seen: Floats, exposure: Floats) -> Floats:
    """The nearest curve that falls with age, and as much of the rest as is more than chance."""
    pools: list[tuple[float, float, int]] = []
    per_bin = _UNTRAINED_PER_BIN
    for reuses, bins, width in zip(seen.tolist(), exposure.tolist(), WIDTHS.tolist(), strict=True):
        # Ages that little has reached yet go on from the ones before.
        weight = 1 / max(per_bin, _UNTRAINED_PER_BIN)
        reuses, bins, count = reuses + per_bin * weight, bins + weight, 1
        per_bin, seconds = max(reuses / bins, 1e-4), bins * width
        while pools and pools[-1][0] * seconds < reuses * pools[-1][1]:
            more = pools.pop()
            reuses, seconds, count = reuses + more[0], seconds + more[1], count + more[2]
        pools.append((reuses, seconds, count))
    falling: Floats = np.repeat([pool[0] / pool[1] for pool in pools], [pool[2] for pool in pools])
    expected = falling * exposure * WIDTHS
    return falling * _shrunk(seen, expected, _strength(seen, expected))


def _untrained_factors() -> Floats:
    """All 1, except that a caller's expected return is believed until it proves wrong."""
    factors = np.ones((len(NAMES), _CELLS, OCTAVES))
    for octave in range(OCTAVES):
        row = factors[EXPECTED, 1 + octave]
        row[:octave] = 0.1
        row[max(octave - 1, 0) : octave + 2] = 4
        row[octave] = 16
    return factors


def _sum(groups: Ints, values: Floats, count: int) -> Floats:
    return np.asarray(np.bincount(groups, values, count), np.float64)


def _sum_rows(groups: Ints, rows: Floats, count: int) -> Floats:
    span = rows.shape[1]
    cells = (groups[:, None] * span + np.arange(span)).ravel()
    return _sum(cells, rows.ravel(), count * span).reshape(count, span)


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.3g}") for value in values.tolist()]
