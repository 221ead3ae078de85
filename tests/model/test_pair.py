"""Two daemons on one bucket, and values that come back. docs/internals/testing.md has long runs."""

import random

import pytest

from tests.model.pair import EVENTS, Pair
from tests.model.planted import PAIR_BUGS
from tests.model.seeds import ROUNDS, SEEDS
from tests.model.stories import Call, X, random_call, undos

_CALLS = 6

pytestmark = pytest.mark.timeout(300 * ROUNDS)


def random_plots(rng, count):
    """Some are short, so that a fault also shows in few calls."""
    return [
        [random_call(rng) if rng.random() < share else None for _ in range(_CALLS)]
        for share in rng.choices([0.6, 0.8, 1], k=count)
    ]


@pytest.fixture(scope="module")
def pair(endpoint):
    with Pair(endpoint) as pair:
        yield pair


@pytest.mark.parametrize("events", [{}, {2: [("fail", "A")]}], ids=["S3 up", "S3 down"])
def test_a_save_that_equals_a_stale_copy_is_still_a_write(pair, events):
    pair.play(list(undos()), events)


if SEEDS:

    @pytest.mark.parametrize("bug", PAIR_BUGS)
    def test_a_planted_bug_is_found(endpoint, bug):
        deleted = [Call("A", "append", X, waits=True), Call("B", "delete")]
        with (
            Pair(endpoint, bug=bug) as pair,
            pytest.raises(AssertionError, match=PAIR_BUGS[bug].symptom),
        ):
            pair.play([*undos(), deleted], {2: [("fail", "A")]})

    @pytest.mark.parametrize("seed", SEEDS)
    def test_any_stories(endpoint, seed):
        rng = random.Random(seed)
        with Pair(endpoint, poll=rng.choice(["1h", "1h", "0.2s"])) as pair:
            for _ in range(3 * ROUNDS):
                events = {
                    at: [(rng.choice(EVENTS), name) for name in "AB" if rng.random() < 0.3]
                    for at in range(_CALLS)
                }
                pair.play(random_plots(rng, 40), events)
            assert pair.seen["stands"] and pair.seen["delete done"], pair.seen

else:

    def test_random_stories_with_an_outage_on_each_side(pair):
        events = {1: [("flush", "A")], 2: [("fail", "B")], 4: [("heal", "B"), ("fail", "A")]}
        before = pair.seen.copy()
        pair.play(random_plots(random.Random(1), 30), events)
        seen = pair.seen - before
        ways = ("append done", "append refused", "replace done", "delete done", "branches")
        assert all(seen[way] for way in (*ways, "stands")), seen
