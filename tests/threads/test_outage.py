"""However something fails, the log gets a few lines that tell the whole of it."""

import logging

import pytest

from kvtier.threads.outage import Outage


@pytest.fixture
def lines(caplog):
    def attempt_each_second(seconds, fails):
        now = 0
        outage = Outage(logging.getLogger("store"), "S3", "memory serves", lambda: now)
        for now in range(seconds):
            if fails(now):
                outage.failed(f"no answer at {now}")
            else:
                outage.succeeded()
        return caplog.messages

    caplog.set_level(logging.INFO)
    return attempt_each_second


def test_an_outage_has_a_beginning_reminders_and_an_end(lines):
    assert lines(2000, lambda now: 100 <= now <= 820) == [
        "S3 fails: no answer at 100; memory serves",
        "S3 still fails (301 of 301 attempts failed, over 5 min): no answer at 400",
        "S3 still fails (601 of 601 attempts failed, over 10 min): no answer at 700",
        "S3 works again (721 of 730 attempts failed, over 12 min)",
    ]


@pytest.mark.parametrize("period_seconds", [2, 9, 11, 45, 200])
def test_what_fails_now_and_then_takes_few_lines_in_an_hour(lines, period_seconds):
    assert 10 <= len(lines(3600, lambda now: now % period_seconds == 0)) <= 25


def test_a_later_outage_is_told_at_once_and_counted_apart(lines):
    assert lines(1011, lambda now: now in (0, 1, 1000))[2:] == [
        "S3 fails: no answer at 1000; memory serves",
        "S3 works again (1 of 10 attempts failed, over 0 ms)",
    ]
