"""Snapshots of recurrent state follow their sessions. S3 has no KV unless a test flushes."""

import dataclasses
from itertools import pairwise

import pytest

from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, tokens_for
from tests.support.state import HYBRID, RECURRENT, restore, save

TOKENS, OTHER = tokens_for(1, 9000), tokens_for(2, 9000)


@pytest.fixture(params=[HYBRID, RECURRENT], ids=["hybrid", "recurrent"])
def spec(request):
    return dataclasses.replace(request.param, name=request.node.nodeid)


@pytest.fixture
def caches(trio, spec):
    yield [node.cache(spec) for node in trio]
    for node in trio:
        node.close_clients()


def snapshot_bytes(nodes):
    return [node.status()["tiers"]["host"]["snapshot_bytes"] for node in nodes]


def test_each_turn_gets_the_latest_snapshot_from_the_node_that_has_it(trio, caches, session):
    ends = [700, 710, 1500, 1501]
    save(caches[0], session, TOKENS[: ends[0]])
    for turn, (saved, end) in enumerate(pairwise(ends), 1):
        best, *_ = trio[turn % 3].client().locate(session)
        assert (best.address, best.tokens) == (trio[turn - 1].tcp, saved)
        got = restore(caches[turn % 3], session, TOKENS[:end], tokens=TOKENS[:end])
        assert got.ready == saved and "peer" in got.by_tier
        save(caches[turn % 3], session, TOKENS[:end])


def test_a_bare_prefix_is_found_on_a_peer(caches):
    a, b, _ = caches
    save(a, None, TOKENS[: 5 * CHUNK])
    prompt = TOKENS[: 5 * CHUNK] + OTHER
    wait_until(lambda: b.lookup(prompt))
    assert restore(b, None, prompt, tokens=prompt).by_tier == {"peer": 5 * CHUNK}


@pytest.mark.parametrize("change", ["edit", "drop", "delete"])
def test_a_change_on_one_node_leaves_no_snapshot_on_another(trio, caches, session, change):
    (a, b, c), before = caches, snapshot_bytes(trio)
    save(a, session, TOKENS[:900], [600, 900])
    assert restore(b, session, TOKENS[:900]).ready == 900
    assert snapshot_bytes(trio) != before
    if change == "edit":
        c.save(session, TOKENS[:500] + OTHER[:5], replace=True)
    else:
        assert getattr(c, change)(session)
    wait_until(lambda: snapshot_bytes(trio) == before)


def test_a_drain_hands_on_the_last_two_snapshots(fleet):
    leaving, other = fleet.start(2)
    for spec in (HYBRID, RECURRENT):
        save(leaving.cache(spec), spec.name, TOKENS[:2000], [1900, 2000])
    done = leaving.drain()
    assert (done["sessions"], done["handed_on"], done["left"]) == (2, 2, {})
    leaving.kill()
    for spec in (HYBRID, RECURRENT):
        for limit in (2000, 1900):
            got = restore(other.cache(spec), spec.name, TOKENS[:2000], limit=limit)
            assert got.by_tier == {"host": limit}
    other.assert_sound()


def test_a_snapshot_of_most_of_the_host_tier_goes_through_every_tier(fleet):
    spec = dataclasses.replace(RECURRENT, state=[((5, 2**20), "float32")] * 5)
    a, b = fleet.start(2, host_memory="128MiB", disk_size="256MiB", policy="lru")
    tokens = TOKENS[:700]
    assert save(a.cache(spec), "chat", tokens, timeout=60).stored == 700
    a.move("chat", "disk")
    assert restore(b.cache(spec), "chat", tokens, timeout=60).by_tier == {"peer": 700}
    a.restart()
    assert restore(a.cache(spec), "chat", tokens, timeout=60).by_tier == {"disk": 700}
    b.move("chat", "s3")
    a.assert_sound()
    a.kill()
    assert restore(b.cache(spec), "chat", tokens, timeout=60).by_tier == {"s3": 700}
    b.assert_sound()
