import math

from kvtier.threads.breaker import Breaker


def test_the_breaker_lets_one_trial_through_after_each_pause():
    now = 0.0
    breaker = Breaker(2, 5.0, lambda: now)
    assert [breaker.failed("a"), breaker.admit(), breaker.failed("b")] == [False, True, True]
    assert (breaker.state, breaker.admit(), breaker.last_failure) == ("open", False, "b")
    now = 5.0
    assert (breaker.state, breaker.admit(), breaker.admit()) == ("half-open", True, False)
    breaker.failed("c")
    now = 10.0
    assert breaker.admit() and breaker.succeeded()
    assert (breaker.state, breaker.admit(), breaker.admit()) == ("closed", True, True)


def test_the_wait_counts_from_the_latest_failure_and_only_once_it_has_opened():
    now = 0.0
    breaker = Breaker(2, 5.0, lambda: now)
    breaker.failed("a")
    assert (breaker.is_tripped, breaker.wait_seconds) == (False, 0)
    now = 1.0
    breaker.failed("b")
    now = 4.0
    assert (breaker.is_tripped, breaker.wait_seconds) == (True, 2)
    now = 9.0
    assert (breaker.is_tripped, breaker.wait_seconds) == (True, 0)


def test_an_endless_pause_ends_only_with_a_success():
    now = 0.0
    breaker = Breaker(1, math.inf, lambda: now)
    assert [breaker.failed("a"), breaker.failed("b")] == [True, False]
    now = 1e9
    assert not breaker.admit()
    assert [breaker.succeeded(), breaker.succeeded(), breaker.admit()] == [True, False, True]


def test_a_failure_may_have_a_pause_of_its_own_and_is_remembered_until_a_success():
    now = 0.0
    breaker = Breaker(1, 5.0, lambda: now)
    assert not breaker.has_failed_within(math.inf)
    breaker.failed("refused", pause_seconds=0.0)
    assert (breaker.is_tripped, breaker.wait_seconds) == (True, 0)
    now = 7.0
    assert breaker.has_failed_within(8) and not breaker.has_failed_within(7)
    breaker.failed("hung")
    assert breaker.wait_seconds == 5
    breaker.succeeded()
    assert not breaker.has_failed_within(math.inf)
