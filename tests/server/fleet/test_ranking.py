"""The arithmetic behind hints and `locate`."""

import pytest

from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Link
from kvtier.remote.fleet.announcer import announced_at, sought_at
from kvtier.remote.fleet.estimates import RestoreForecast
from kvtier.wire.v1.nodes_pb2 import Estimate


def test_a_longer_prefix_is_always_announced_where_it_is_sought():
    for longer in range(1, 130):
        announced = announced_at(longer, is_bare=True)
        assert len(announced) < 2 * longer.bit_length()
        for held in range(longer):
            assert announced & sought_at(held, longer)
        # A prompt that shares only a head, of any length, with a session.
        assert announced_at(1000, is_bare=False) & {n for n in sought_at(0, 999) if n <= longer}


def estimate(version, held, load_seconds, **more):
    """A token is 1 MB, and takes 10 ms to compute."""
    fields = {"history_tokens": 1000, "saved_tokens": 900, "token_bytes": 1e6, "a": 0.01} | more
    return Estimate(version=version, held_tokens=held, load_seconds=load_seconds, **fields)


COSTS = Costs(links={"peer": Link(0, 1e9), "s3": Link(0, 5e7)})


def test_a_node_loads_its_own_then_a_peers_then_from_s3_and_computes_the_rest():
    nodes = {"latest": estimate(2, 800, 0.08), "stale": estimate(1, 400, 0.04, saved_tokens=400)}
    outlook = RestoreForecast(COSTS, nodes, [], has_s3=True)
    rest = 100 * 0.02 + 100 * 0.01
    assert [outlook.seconds(node) for node in ("latest", "stale", "other")] == pytest.approx(
        [0.08 + rest, 0.04 + 0.04 + 0.4 + rest, 0.08 + 0.8 + rest]
    )


def test_a_measured_prefill_takes_the_place_of_a_slower_tier():
    outlook = RestoreForecast(COSTS, {}, [estimate(2, 0, 0, is_measured=True)], has_s3=True)
    assert outlook.seconds("any") == pytest.approx(1000 * 0.01)


def test_an_older_version_counts_only_as_far_as_it_agrees():
    latest = estimate(3, 900, 0.09, chunk_tokens=256, marks=b"a" * 8 + b"b" * 8 + b"c" * 8)
    edited = estimate(2, 900, 0.09, chunk_tokens=256, marks=b"a" * 8 + b"bx" * 4 + b"y" * 8)
    outlook = RestoreForecast(COSTS, {"latest": latest, "edited": edited}, [], True)
    assert (outlook.tokens("latest"), outlook.tokens("edited")) == (900, 256)


def test_kv_of_a_history_that_was_cut_short_does_not_count():
    latest = estimate(3, 0, 0, history_tokens=100, saved_tokens=100)
    assert (
        RestoreForecast(COSTS, {"old": estimate(2, 900, 0.09)}, [latest], True).tokens("old") == 100
    )


def test_only_the_latest_snapshot_is_fetched():
    sizes = {"token_bytes": 0, "state_bytes": 10**8, "chunk_tokens": 256, "history_tokens": 900}
    nodes = {
        "latest": estimate(2, 900, 0.01, marks=b"a" * 24, **sizes),
        "stale": estimate(1, 600, 0.01, marks=b"a" * 16, saved_tokens=600, **sizes),
    }
    outlook = RestoreForecast(COSTS, nodes, [], has_s3=True)
    assert outlook.tokens("stale") == 0
    assert [outlook.seconds(node) for node in ("latest", "stale", "other")] == pytest.approx(
        [0.01, 0.11, 0.11]
    )
