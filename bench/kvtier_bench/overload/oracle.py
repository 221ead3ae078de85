"""How good a wait estimate could be, if it knew all but the lengths of the running replies.

The oracle is told how many holders will leave before a waiter's turn, and so of every later
arrival. It knows the true distribution of lengths, and the exact end of each holder that has grown,
gives way or starts later. It then picks the time that is likeliest to be within the target.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DRAWS = 200
_NORMAL = np.array([NormalDist().inv_cdf((at + 0.5) / 4096) for at in range(4096)])


class Holding(NamedTuple):
    """Times are in mean service times."""

    began: float
    known_at: float
    """From when its end is no secret."""
    ended: float
    expected: float
    """The time of the reply that its caller expected."""
    took: float
    most: float
    """That of the reply, and of the longest that the ladder allowed."""


def best_estimates(
    waits: Sequence[tuple[float, float]], holdings: Sequence[Holding], noise: float, target: float
) -> list[float]:
    """`waits` are when each waiter came, and how long it waited."""
    began, known_at, ended, expected, took, most = np.array(holdings).reshape(-1, 6).T
    dice, estimates = np.random.default_rng(0), []
    for at, wait in waits:
        passed = np.sort(ended[(ended > at) & (ended <= at + wait)])
        if not len(passed):
            estimates.append(wait)
            continue
        is_secret = (began <= at) & (at < known_at)
        known = np.sort(ended[(ended > at) & ~is_secret])[: len(passed)]
        reply_began, usual = (ended - took)[is_secret], expected[is_secret]
        so_far = np.log(np.maximum(at - reply_began, 1e-9) / usual) / noise
        outlived = np.minimum(np.searchsorted(_NORMAL, so_far), len(_NORMAL) - 1)
        drawn = _NORMAL[dice.integers(outlived, len(_NORMAL), (_DRAWS, len(usual)))]
        secret = reply_began + np.minimum(usual * np.exp(noise * drawn), most[is_secret])
        ends = np.sort(np.hstack([secret, np.tile(known, (_DRAWS, 1))]), axis=1)
        estimates.append(_likeliest(ends[:, len(passed) - 1] - passed[-1] + wait, target))
    return estimates


def _likeliest(waits: NDArray[np.float64], target: float) -> float:
    # The best one is just within the target of some draw.
    guesses = waits * (1 + 0.999 * target)
    hits = np.abs(guesses[:, None] - waits) <= target * waits
    return float(guesses[hits.sum(axis=1).argmax()])
