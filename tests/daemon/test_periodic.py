"""A daemon with nothing to do wakes about once a second."""

import math

import pytest

from kvtier.eventloop.periodic import pause_seconds


@pytest.mark.parametrize("period", [0.1, 0.25, 1.0])
@pytest.mark.parametrize("now", [7.01, 7.52, 7.99])
def test_quick_jobs_meet_on_multiples_of_their_period(period, now):
    pause = pause_seconds(period, now)
    assert 0 < pause <= period
    assert math.remainder(now + pause, period) == pytest.approx(0, abs=1e-9)


def test_a_slow_job_waits_its_whole_period_and_then_for_the_others():
    assert 7.25 + pause_seconds(30.0, 7.25) == 38.0
