"""Random calls, faults and restarts, against a model. docs/internals/testing.md has long runs.

Steps come from a shuffled deck, so that even a short run takes every kind. The daemon's timing
differs from run to run, so a failure is not shrunk: it lists the steps that led to it.
"""

import contextlib
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.model.model import CHUNK
from tests.model.owner import Owner
from tests.model.planted import BUGS
from tests.model.player import Player
from tests.model.seeds import ROUNDS, SEEDS
from tests.model.world import ROOMY, ROUTES, Setup, World, random_setup

_LOGGED_LINES = 200
QUICK = {
    "roomy": Setup("lru", ROOMY, has_s3=True),
    "tight": Setup("learned", "3MiB", has_plans=True, compression="on"),
}
pytestmark = pytest.mark.timeout(300 * ROUNDS)


@contextlib.contextmanager
def reported(world, *players):
    try:
        yield
    except BaseException as error:
        logs = ["\n".join(player.log[-_LOGGED_LINES:]) for player in players]
        error.add_note("\n\n".join([str(world.setup), *logs, world.daemon.log[-3000:]]))
        raise


def play_alone(setup, seed, request, left_out=()):
    endpoint = request.getfixturevalue("endpoint") if setup.has_s3 else None
    with World(setup, endpoint) as world:
        owner = Owner(world, seed)
        with reported(world, owner):
            owner.play(ROUNDS, left_out)
        # An eviction may come between a lookup and its restore, but seldom.
        assert owner.seen["broken"] <= owner.seen["promised"] / 10, owner.seen
        return owner.seen + world.counters()


def play_together(setup, seed, request):
    endpoint = request.getfixturevalue("endpoint") if setup.has_s3 else None
    with World(setup, endpoint) as world, ThreadPoolExecutor(4) as threads:
        players = [Player(world, f"{seed}/{number}", is_alone=False) for number in range(4)]

        def play(player):
            calls = [*player.calls(), player.move]
            for call in player.rng.sample(calls, len(calls)):
                player.step(call)

        with reported(world, *players):
            for _ in range(2 * ROUNDS):
                games = [threads.submit(play, player) for player in players]
                while not all(game.done() for game in games):
                    assert world.daemon.verify()["problems"] == []
                for game in games:
                    game.result()
                world.daemon.assert_sound()
            for player in players:
                for name in player.names:
                    player.check_history(name)
        seen = sum((player.seen for player in players), Counter())
        assert seen["broken"] <= seen["promised"] / 10, seen
        return seen + world.counters()


def assert_every_path_was_taken(seen, *more):
    ways = ("submit_save", "save_layers", "restore_layers", "conflict", *ROUTES)
    assert not [way for way in (*ways, "evicted_chunks.host", *more) if not seen[way]], seen
    assert min(seen[source] for source in ("host", "disk", "recomputed")) > CHUNK, seen


@pytest.mark.parametrize("bug", BUGS if SEEDS else ["always misses"])
def test_a_planted_bug_is_found(bug):
    with World(Setup("lru", ROOMY, bug=bug), None) as world:
        owner = Owner(world, 1)
        with pytest.raises(AssertionError, match=BUGS[bug].symptom):
            owner.play(rounds=4)


if SEEDS:

    @pytest.mark.parametrize("play", [play_alone, play_together])
    @pytest.mark.parametrize("seed", SEEDS)
    def test_any_setup(request, seed, play):
        seen = play(random_setup(random.Random(seed)), seed, request)
        assert seen["restores"] > 0

else:

    def test_with_room_on_every_tier_all_that_is_owed_comes_back(request):
        # A start is slow with S3, and the next test takes these steps.
        slow = ("daemon_ttl", "damage_history", "kill_in_a_call", "full_pool", "restart")
        seen = play_alone(QUICK["roomy"], 1, request, left_out=slow)
        assert_every_path_was_taken(seen, "gpu", "s3", "pages loaded", "refused", "recovered")
        assert seen["owed"] > 100 * CHUNK
        assert seen["hybrid loaded"] and seen["recurrent loaded"], seen

    def test_with_tiny_tiers_and_quotas(request):
        seen = play_alone(QUICK["tight"], 2, request)
        assert_every_path_was_taken(seen, "evicted_chunks.disk")

    def test_four_workers_at_once(request):
        seen = play_together(Setup("learned", "4MiB"), 3, request)
        assert_every_path_was_taken(seen, "evicted_chunks.disk")
