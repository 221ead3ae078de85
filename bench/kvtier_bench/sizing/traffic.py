"""Conversations whose rate of requests is steady from the first second on, and rises in steps."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from statistics import NormalDist

from kvtier.planning.calibration.fit import HISTORY_SHARE
from kvtier_bench.chat.conversations import Conversation, Passage, Turn

SYSTEM_TOKENS, FIRST_TOKENS, LATER_TOKENS, OUTPUT_TOKENS = 128, 750, 40, 4
_LENGTH_SIGMA, _GAP_SIGMA = 0.3, 1.0
_RETURNS, _MOST_TURNS = 0.75, 12
_MEAN_TURNS = (1 - _RETURNS**_MOST_TURNS) / (1 - _RETURNS)
_EARLIER_GAPS = 40
_STRATA = 16
_CANDIDATES = 40

SYSTEM = Passage("system", SYSTEM_TOKENS)


def _quantiles(dice: random.Random) -> Iterator[float]:
    """Each 16 cover all of the range, so that a short run has the whole distribution."""
    while True:
        for stratum in dice.sample(range(_STRATA), _STRATA):
            yield min(max((stratum + dice.random()) / _STRATA, 0.005), 0.995)


def stepped(
    name: str, rates: Sequence[float], gap_seconds: float, seconds: float
) -> list[Conversation]:
    """Each rate lasts so many seconds. A step adds conversations to those that go on, since a
    service that had to take all of them cold at once might never recover.

    Of several draws, it adds the one that brings its own requests closest to the rate.
    """
    made: list[Conversation] = []
    for step, (last, rate) in enumerate(pairwise([0.0, *rates])):
        window = (step + HISTORY_SHARE) * seconds, (step + 1) * seconds
        requests = rate * (window[1] - window[0])
        there = _counts(made, *window)
        wanted = requests - there[0], requests / _MEAN_TURNS - there[1]
        span = step * seconds, (len(rates) + 1) * seconds
        draws = (
            _steady(f"{name}-{step}-{draw}", rate - last, gap_seconds, *span)
            for draw in range(_CANDIDATES)
        )
        made += min(draws, key=partial(_distance, wanted, window))
    return made


def _distance(
    wanted: tuple[float, float], window: tuple[float, float], added: list[Conversation]
) -> float:
    return math.dist(wanted, _counts(added, *window))


def _counts(made: Sequence[Conversation], since: float, until: float) -> tuple[int, int]:
    """The requests that are due between these times, and the first turns among them."""
    is_due = [
        [
            since <= at < until
            for at in accumulate(it.at_seconds + it.think_seconds for it in one.turns)
        ]
        for one in made
    ]
    return sum(map(sum, is_due)), sum(turns[0] for turns in is_due)


def _steady(
    name: str, rate: float, gap_seconds: float, since: float, until: float
) -> list[Conversation]:
    """Turns are geometric in number, and lengths and gaps log-normal. A conversation that began
    before `since` starts at its next turn, with all that was said so far."""
    dice, normal = random.Random(name), NormalDist().inv_cdf
    counts, lengths, gaps = (_quantiles(dice) for _ in range(3))
    block_seconds, made = _STRATA * _MEAN_TURNS / rate, list[Conversation]()
    earlier = math.ceil(_EARLIER_GAPS * gap_seconds / block_seconds)
    for number in range(-earlier * _STRATA, math.ceil((until - since) / block_seconds) * _STRATA):
        at = (number // _STRATA + dice.random()) * block_seconds
        own, turns = f"{name}{number:+}", list[Turn]()
        said = round(FIRST_TOKENS * math.exp(_LENGTH_SIGMA * normal(next(lengths))))
        for turn in range(min(math.ceil(math.log(next(counts), _RETURNS)), _MOST_TURNS)):
            gap = gap_seconds * math.exp(_GAP_SIGMA * normal(next(gaps))) if turn else 0.0
            at += gap
            if turns:
                turns.append(Turn([Passage(f"{own} {turn}", LATER_TOKENS)], OUTPUT_TOKENS, 0, gap))
            elif at >= 0:
                turns.append(Turn([Passage(own, said)], OUTPUT_TOKENS, since + at))
            said += LATER_TOKENS + OUTPUT_TOKENS
        if turns:
            made.append(Conversation(own, turns, SYSTEM))
    return made
