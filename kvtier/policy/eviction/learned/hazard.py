"""The reuse hazard: reuses per second, by idle age and features.

It is a base rate per age bin, times a factor per feature value, times another per feature value
and age octave. Each has a gamma prior, whose strength is estimated too: where the counts differ
by no more than chance, the factors stay at 1 and the base falls with age. That ranks as LRU does.
"""

from bisect import bisect_right
from collections.abc import Iterator
from operator import add
from typing import NamedTuple

import numpy as np

from kvtier.policy.eviction.ages import (
    BINS,
    BINS_PER_OCTAVE,
    EDGES,
    MAX_AGE_SECONDS,
    OCTAVE_OF_BIN,
    OCTAVES,
    WIDTHS,
    Floats,
    Ints,
    bins_of,
    octave_of,
)
from kvtier.policy.eviction.learned.features import EXPECTED, KINDS, NAMES, SCALES, VALUES
from kvtier.policy.eviction.learned.sample import IdleIntervals
from kvtier.policy.state import State, reading

_VERSION = 1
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
_FEATURES = np.arange(len(NAMES))
_FIRST_CELLS = _FEATURES * _CELLS
_KIND_CELLS = [(_FIRST_CELLS + kind * VALUES).tolist() for kind in range(KINDS)]
_STEPS = np.subtract.outer(np.arange(VALUES - 1), np.arange(VALUES - 1))
# How much a value's counts tell of its neighbours': in all, and in one octave.
_NEIGHBOURS = np.where(abs(_STEPS) < 3, [0.3**_STEPS**2, 0.5**_STEPS**2], 0)
_ALONE = np.array([_STEPS == 0] * 2, np.float64)
_EDGES: list[float] = EDGES.tolist()
# This favours nearer horizons a little, so that of two chunks with one hazard the older goes.
_HORIZON_SECONDS = EDGES[1:] * 1e-3


class ReuseForecast(NamedTuple):
    """For each of several idle chunks (rows), by the end of each age bin (columns)."""

    chance: Floats
    """That it has been used again."""
    held_seconds: Floats
    """How long it is expected to have been held, from now until that use or the bin's end."""


class Hazard:
    def __init__(self) -> None:
        self._base = np.tile(_UNTRAINED_PER_BIN / WIDTHS, (KINDS, 1))
        self._saved_base: Floats | None = None
        self._prior = _untrained_factors()
        self._by_value = np.ones((len(NAMES), _CELLS))
        self._by_octave = np.ones((len(NAMES), _CELLS, OCTAVES))
        self._set_factors(self._prior.copy())
        self._known_octaves = 0
        self._has_pattern = np.zeros((len(NAMES), KINDS), bool)

    def forecast(self, features: bytes, ages_seconds: Floats) -> ReuseForecast:
        """`features` has those of each chunk, end to end."""
        ages = np.minimum(np.maximum(ages_seconds, 0), MAX_AGE_SECONDS)
        rows = np.frombuffer(features, np.uint8).reshape(len(ages), -1)
        kinds = rows[:, 0]
        factors = self._factors[_FEATURES, rows[:, 1:] + rows[:, :1] * VALUES].prod(axis=1)
        rates = self._base[kinds] * factors.repeat(BINS_PER_OCTAVE, axis=1)
        ahead = np.minimum(np.maximum(EDGES[1:] - ages[:, None], 0), WIDTHS)
        chance = -np.expm1((rates * -ahead).cumsum(axis=1))
        by_bin = chance.copy()
        by_bin[:, 1:] -= chance[:, :-1]
        return ReuseForecast(chance, (by_bin / rates).cumsum(axis=1))

    def best_rates(self, features: bytes, ages_seconds: Floats) -> Floats:
        """Hits per second held, if each chunk is held for as long as is best."""
        ages = np.minimum(np.maximum(ages_seconds, 0), MAX_AGE_SECONDS)
        rows = np.frombuffer(features, np.uint8).reshape(len(ages), -1)
        span = self._span(float(ages.max()), int(rows[:, 1 + EXPECTED].max()))
        bins = span * BINS_PER_OCTAVE
        table = self._factors.reshape(-1, OCTAVES)[:, :span]
        factors = table[(rows[:, 1:] + rows[:, :1] * VALUES + _FIRST_CELLS).T].prod(axis=0)
        # Bins run down the rows here, where sums over them are quickest.
        rates = factors.T.repeat(BINS_PER_OCTAVE, axis=0)
        rates *= self._base.T[:bins, rows[:, 0]]
        ahead = np.maximum(ages - EDGES[1 : bins + 1, None], -WIDTHS[:bins, None])
        np.minimum(ahead, 0, out=ahead)
        best: Floats = _by_horizon(rates, ahead, _HORIZON_SECONDS[:bins, None]).max(axis=0)
        return best

    def best_rate(self, features: bytes, age_seconds: float) -> float:
        """`best_rates` for one chunk, in far fewer steps."""
        age = min(max(age_seconds, 0.0), MAX_AGE_SECONDS)
        first = bisect_right(_EDGES, age) - 1
        bins = self._span(age, features[1 + EXPECTED]) * BINS_PER_OCTAVE
        cells = list(map(add, _KIND_CELLS[features[0]], features[1:]))
        rates = np.multiply.reduce(self._by_bin.take(cells, axis=0))[first:bins]
        ahead = -WIDTHS[first:bins]
        ahead[0] = age - _EDGES[first + 1]
        return float(np.maximum.reduce(_by_horizon(rates, ahead, _HORIZON_SECONDS[first:bins])))

    def _span(self, age_seconds: float, expected: int) -> int:
        """The octaves that can hold the best horizon. Past all that is known, the rate falls."""
        return min(max(self._known_octaves, octave_of(age_seconds) + 2, expected + 1), OCTAVES)

    def refit(self, intervals: IdleIntervals) -> Iterator[None]:
        """One round of coordinate ascent from the last fit, in steps of a few milliseconds.

        `forecast` goes by the last fit until the round is over.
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
        self._known_octaves = max(self._known_octaves, span)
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
            "version": _VERSION,
            "base": [_rounded(row) for row in self._base],
            "factors": [
                [int(feature), int(cell), _rounded(learned[feature, cell])]
                for feature, cell in np.argwhere(abs(learned - 1).max(axis=2) > 0.01)
            ],
        }

    def load(self, state: object) -> None:
        """What an earlier run learned becomes the prior, which new evidence overrides."""
        with reading("reuse rates", state, _VERSION) as saved:
            base = np.array(saved["base"], np.float64).reshape(KINDS, BINS)
            learned = np.ones_like(self._prior)
            for feature, cell, factors in saved["factors"]:
                learned[feature, cell] = factors
            if not all(((table > 0) & (table < np.inf)).all() for table in (base, learned)):
                raise ValueError("a rate is not positive")
        self._base = self._saved_base = base.clip(1e-15, 1e6)
        self._prior = _untrained_factors() * learned.clip(1e-3, 1e3)
        self._known_octaves = OCTAVES
        self._by_value[:] = self._by_octave[:] = 1
        self._set_factors(self._prior.copy())


def _by_horizon(rates: Floats, ahead: Floats, extra_seconds: Floats) -> Floats:
    """Hits per second held until the end of each bin. `ahead` is minus the time left in each."""
    ahead *= rates
    lost = np.expm1(np.add.accumulate(ahead))
    held = np.negative(lost)
    held[1:] += lost[:-1]
    held /= rates
    ratios: Floats = lost / (-extra_seconds - np.add.accumulate(held))
    return ratios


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
