"""The parts of the sizing benchmark that need no engine."""

from datetime import UTC, datetime
from itertools import accumulate

import pytest
from kvtier_bench.sizing import figures, traffic


def test_requests_come_at_each_rate_of_the_steps():
    times = []
    for conversation in traffic.stepped("a", [6, 9, 11], 3, 50):
        times += accumulate(turn.at_seconds + turn.think_seconds for turn in conversation.turns)
    for since, rate in ((10, 6), (60, 9), (110, 11)):
        assert sum(since <= at < since + 40 for at in times) == pytest.approx(40 * rate, rel=0.03)


def test_a_failed_request_misses_the_goal_and_the_warm_up_does_not_count():
    def line(at, cached, **more):
        usage = {"prompt_tokens": 100, "cached_tokens": cached}
        time = datetime.fromtimestamp(at, UTC).isoformat()
        return {"timestamp": time, "status": 200, "usage": usage, "first_token_seconds": 1} | more

    log = [line(1, 0), *(line(10 + at, 40) for at in range(4)), line(15, 0, status=429)]
    found = figures.measured(log, 10, 20, 0)
    assert found[:4] == (5, 1, 0.5, 0.4) and found.ttft_p90_seconds > 1


@pytest.mark.parametrize(
    ("goal", "limit", "hits", "met"),
    [(2, 7, 0.54, (True, True)), (2, 7.3, 0.56, (False, False)), (9, 8, 0.5, (True, False))],
)
def test_the_targets_can_be_missed(goal, limit, hits, met):
    plan = {"hit_ratio": hits, "ttft_p90_seconds": None}
    rows = [
        figures.Row("prediction", rate, plan, figures.Measured(9, 0, rate, 0.5, 0.1, seconds))
        for rate, seconds in ((8, 4), (4, 1))
    ]
    found = figures.targets(rows, goal, limit)
    assert (found["hit_ratio"]["met"], found["limit"]["met"]) == met
    assert found["limit"]["measured_per_second"] == (6 if goal == 2 else None)
    assert ("miss" in figures.table(rows, found).note) == (not all(met))
