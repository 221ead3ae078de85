"""Idle ages, in bins whose width grows with the age."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

OCTAVES = 26
BINS_PER_OCTAVE = 3
BINS = OCTAVES * BINS_PER_OCTAVE
_UNIT_SECONDS = 1 / 16

EDGES: Floats = _UNIT_SECONDS * (2 ** (np.arange(BINS + 1) / BINS_PER_OCTAVE) - 1)
"""From 0 to 48 days."""
WIDTHS: Floats = np.diff(EDGES)
OCTAVE_OF_BIN: Ints = np.arange(BINS) // BINS_PER_OCTAVE
MAX_AGE_SECONDS = float(EDGES[-2])


def bins_of(ages_seconds: Floats) -> Ints:
    """For ages from 0 to `MAX_AGE_SECONDS`."""
    return np.searchsorted(EDGES, ages_seconds, side="right") - 1


def octave_of(age_seconds: float) -> int:
    age_seconds = min(age_seconds, MAX_AGE_SECONDS) if age_seconds > 0 else 0.0
    return int(age_seconds / _UNIT_SECONDS + 1).bit_length() - 1
