"""A bounded sample of requests, and of how long each waited to be reused."""

import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.policy.eviction.ages import MAX_AGE_SECONDS, Floats, Ints
from kvtier.policy.eviction.learned.features import EXPECTED, FIRST_TRAIT, OWN, UNKNOWN

Bytes = NDArray[np.uint8]

_RINGS = 4
_RING_ROWS = 4096
_ROWS = _RINGS * _RING_ROWS


class IdleIntervals(NamedTuple):
    """Stretches of idleness. Those that have not ended in a reuse are censored.

    One with a negative weight takes back the start of another, which was not watched.
    """

    features: Ints
    ages_seconds: Floats
    weights: Floats
    reused: Floats
    """The weight, for an interval that ended in a reuse, and otherwise 0."""


class Batch(NamedTuple):
    """Rows of conversations' own chunks."""

    traits: Bytes
    reused: Floats
    """The share that was used again."""
    reuse_ages_seconds: Floats
    waited_seconds: Floats
    """How long the rest is known not to have been."""


def suits_mixture(features: Bytes) -> NDArray[np.bool_]:
    """Which rows have traits, and no expected return, which only the factors believe."""
    is_own = (features[:, 0] | features[:, 1 + EXPECTED]) == OWN
    suited: NDArray[np.bool_] = is_own & (features[:, FIRST_TRAIT] > 0)
    return suited


class RequestSample:
    """Each ring takes a quarter as many rows as the one before, and so reaches further back.

    A row is named by a ticket. Once the row is overwritten, its ticket does nothing.
    """

    def __init__(self) -> None:
        self.count = 0
        self._serial = 0
        self._free: list[int] = []
        self._next = [0] * _RINGS
        self._tickets = np.full(_ROWS, -1, np.int64)
        self._features = np.zeros((_ROWS, len(UNKNOWN)), np.uint8)
        self._began = np.zeros(_ROWS)
        self._first_age = np.zeros(_ROWS)
        self._watched_until = np.zeros(_ROWS)
        self._reused = np.zeros(_ROWS)
        self._reuse_age = np.zeros(_ROWS)
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return min(self.count, _ROWS)

    @property
    def features(self) -> Bytes:
        return self._features[: len(self)]

    def without(self, rows: NDArray[np.bool_]) -> "RequestSample":
        """A copy that tells nothing of these rows."""
        sample = copy.deepcopy(self)
        for ticket in self._tickets[: len(self)][rows].tolist():
            sample.cancel(ticket)
        return sample

    def begin(self, features: bytes, now: float, age_seconds: float = 0.0) -> int:
        """Watch chunks that have been idle for `age_seconds` already."""
        row = self._free.pop() if self._free else self._take_row()
        self._serial += 1
        self._tickets[row] = ticket = self._serial * _ROWS + row
        self._features[row] = np.frombuffer(features, np.uint8)
        self._began[row], self._watched_until[row] = now - age_seconds, np.inf
        self._first_age[row] = age_seconds
        self._reused[row] = self._reuse_age[row] = 0.0
        return ticket

    def cancel(self, ticket: int) -> None:
        """Take the row back, for the next `begin` to use."""
        row = ticket % _ROWS
        if self._tickets[row] == ticket:
            self._tickets[row] = -1
            self._watched_until[row], self._reused[row] = -np.inf, 0.0
            self._free.append(row)

    def _take_row(self) -> int:
        row = self.count
        self.count += 1
        if row < _ROWS:
            return row
        ring = min(((row & -row).bit_length() - 1) // 2, _RINGS - 1)
        self._next[ring] = (self._next[ring] + 1) % _RING_ROWS
        return ring * _RING_ROWS + self._next[ring]

    def reuse(self, ticket: int, share: float, now: float) -> None:
        """This share of the row's chunks was used again."""
        row = ticket % _ROWS
        if self._tickets[row] == ticket and now <= self._watched_until[row]:
            share = min(share, 1 - self._reused[row])
            if share > 0:
                self._reused[row] += share
                change = now - self._began[row] - self._reuse_age[row]
                self._reuse_age[row] += change * share / self._reused[row]

    def lose(self, ticket: int, now: float) -> None:
        """From now on, a reuse of the row's chunks would go unnoticed."""
        row = ticket % _ROWS
        if self._tickets[row] == ticket:
            self._watched_until[row] = min(self._watched_until[row], now)

    def intervals(self, now: float) -> IdleIntervals:
        rows = len(self)
        reused = self._reused[:rows]
        ended, waiting = np.flatnonzero(reused > 0), np.flatnonzero(reused < 0.999)
        waited = np.minimum(self._watched_until[waiting], now) - self._began[waiting]
        late = np.flatnonzero(self._first_age[:rows])
        chosen = np.concatenate((ended, waiting, late))
        ages = np.concatenate((self._reuse_age[ended], waited, np.zeros(len(late))))
        return IdleIntervals(
            self._features[chosen, :FIRST_TRAIT].astype(np.intp),
            np.maximum(ages, self._first_age[chosen]).clip(0, MAX_AGE_SECONDS),
            np.concatenate((reused[ended], 1 - reused[waiting], np.full(len(late), -1))),
            np.concatenate((reused[ended], np.zeros(len(waiting) + len(late)))),
        )

    def draw(self, count: int, now: float) -> Batch:
        """At most so many rows, at random."""
        rows = self._random.integers(len(self), size=count + count // 4)
        features = self._features[rows]
        kept = np.flatnonzero(suits_mixture(features) & (self._tickets[rows] > 0))[:count]
        rows = rows[kept]
        waited = np.minimum(self._watched_until[rows], now) - self._began[rows]
        return Batch(
            features[kept, FIRST_TRAIT:],
            self._reused[rows],
            self._reuse_age[rows].clip(0, MAX_AGE_SECONDS),
            waited.clip(0, MAX_AGE_SECONDS),
        )
