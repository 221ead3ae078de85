"""Sessions and prefixes that move between nodes. Nothing fails here, and S3 has no KV."""

import dataclasses
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    assert_exact,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)


@pytest.fixture
def caches(trio, spec):
    yield [node.cache(spec) for node in trio]
    for node in trio:
        node.close_clients()


def test_a_session_that_moves_away_and_back_gets_each_turn_from_the_peer(trio, caches, session):
    a, b, _ = caches
    tokens, lent_bytes = tokens_for(1, 1500), trio[0].counter("lent_bytes")
    save(a, session, tokens[:700])
    assert restore(b, session, tokens[:700]).by_tier == {"peer": 700}
    assert trio[0].counter("lent_bytes") - lent_bytes == 700 * 256
    assert restore(b, session, tokens[:700]).by_tier == {"host": 700}
    assert save(b, session, tokens) == 2
    got = restore(a, session, tokens)
    assert (got.version, got.by_tier) == (2, {"host": 512, "peer": 988})


def test_a_prompt_finds_the_turns_that_this_node_has_not_heard_of(caches, session):
    a, b, c = caches
    tokens = tokens_for(1, 1400)
    save(a, session, tokens[:600])
    save(b, session, tokens[:1300])
    wait_until(lambda: a.lookup(tokens, session_id=session) == 1300)
    assert restore(a, session, tokens, tokens=tokens).by_tier == {"host": 512, "peer": 788}
    edited = tokens[:900] + tokens_for(2, 300)
    assert restore(c, session, edited, tokens=edited).ready in (768, 900)


def test_a_peer_serves_from_its_disk_and_beside_a_prefill(trio, caches, session):
    a, b, _ = caches
    tokens = tokens_for(1, 2000)
    a.save(session, tokens, kv_for(tokens[:1900], a.spec))
    trio[0].move(session, "disk")
    plan = b.plan(session)
    assert plan.stored == 1900
    assert trio[1].admin_json("explain", session)["kv"][0]["tiers"] == {"peer": 1900}
    into, expected = poisoned(2000, b.spec), kv_for(tokens, b.spec)
    got = b.restore(session, into=into, prefill=prefill_from(expected, into))
    assert (got.by_tier, got.recomputed) == ({"peer": 1900}, 100)
    assert_exact(into, expected, 0, 2000)


def test_a_new_session_finds_a_shared_prefix(trio, caches, session):
    a, b, _ = caches
    shared = tokens_for(1, 5 * CHUNK + 10)
    save(a, session, shared + tokens_for(2, 3000))
    prompt = shared + tokens_for(3, 1000)
    assert restore(b, session + "'", prompt, tokens=prompt).by_tier == {"peer": 5 * CHUNK}
    other = dataclasses.replace(b.spec, revision="next")
    assert trio[1].cache(other).lookup(prompt) == 0


def test_a_conversation_without_an_id_follows_too(caches):
    a, b, _ = caches
    tokens = tokens_for(1, 23 * CHUNK)
    save(a, None, tokens[: 20 * CHUNK])
    save(b, None, tokens)
    wait_until(lambda: a.lookup(tokens) == len(tokens))
    assert restore(a, None, tokens, tokens=tokens).by_tier == {"host": 5120, "peer": 768}


def test_its_tail_follows_to_the_block(caches):
    a, b, c = caches
    tokens, other = tokens_for(1, 1000), tokens_for(2, 100)
    for length in (100, 700):
        save(a, None, tokens[:length])
        parting = tokens[: length - 20] + other
        wait_until(lambda prompt=parting, end=length: b.lookup(prompt) == (end - 20) // 16 * 16)
        wait_until(lambda end=length: c.lookup(tokens) == end)
        assert restore(c, None, tokens, tokens=tokens).by_tier == {"peer": length}


def test_calls_in_turn_behave_as_on_one_daemon(caches, session):
    a, b, c = caches
    assert a.save(session, [1, 2], metadata=b"m") == 1
    assert b.save(session, [1, 2, 3]) == 2
    assert a.save(session, [9], replace=True) == 3
    with pytest.raises(kvtier.Conflict, match="position 0"):
        b.save(session, [1, 2, 3, 4])
    with pytest.raises(kvtier.Conflict, match="version 3"):
        c.save(session, [7], if_version=2)
    assert b.save(session, [9, 8], if_version=3) == 4
    assert (c.session(session).tokens, c.session(session).metadata) == ([9, 8], b"m")
    assert a.delete(session)
    assert c.save(session, [5]) == 1
    assert b.history(session) == [5]


def test_a_session_keeps_its_kv_ttl_on_another_node(trio, caches, session):
    a, b, _ = caches
    tokens = tokens_for(1, 300)
    save(a, session, tokens[:100], kv_ttl=3)
    assert save(b, session, tokens).stored == 300
    wait_until(lambda: not trio[1].show(session)["kv"])


def test_racing_writers_end_in_one_history_and_each_loser_is_told(trio, caches, session):
    def write(name, number):
        try:
            return caches[number].save(name, [1, number]) and number
        except kvtier.Conflict:
            return None

    with ThreadPoolExecutor(3) as threads:
        for name in (f"{session} {n}" for n in range(10)):
            caches[0].save(name, [1])
            (winner,) = set(threads.map(write, [name] * 3, range(3))) - {None}
            assert [cache.history(name) for cache in caches] == [[1, winner]] * 3


def test_locate_ranks_holders_before_a_node_that_would_fetch(trio, caches, session):
    tokens = tokens_for(1, 4000)
    routers = [node.client() for node in trio]
    save(caches[1], session, tokens)
    restore(caches[2], session, tokens)
    trio[1].move(session, "disk")
    expected = [(trio[2].tcp, 4000), (trio[1].tcp, 4000), (trio[0].tcp, 0)]
    sessions = trio[0].status()["history"]["sessions"]

    def agree():
        found = [router.locate(session) for router in routers]
        return (
            all({one.address: one.tokens for one in f} == dict(expected) for f in found) and found
        )

    for found in wait_until(agree):
        assert [one.seconds for one in found] == sorted(one.seconds for one in found)
        assert found[0].seconds > 0
        assert found[0].tokens == 4000
    assert trio[0].status()["history"]["sessions"] == sessions, "locating took a copy"
    with kvtier.Client(found[0].address) as client:
        assert restore(client.cache(caches[0].spec), session, tokens).ready == 4000


def test_new_sessions_spread_and_every_router_agrees(trio):
    routers = [node.client() for node in trio]
    wait_until(lambda: all(len(router.locate("new")) == 3 for router in routers))
    firsts = Counter()
    for number in range(45):
        first, *others = (router.locate(f"new {number}") for router in routers)
        assert others == [first] * 2
        firsts[first[0].address] += 1
    assert len(firsts) == 3


def test_drop_delete_and_invalidate_reach_the_others_at_once(trio, caches, session):
    """The nodes poll the bucket once an hour, so only a call can have told them."""
    a, b, c = caches
    tokens = tokens_for(1, 700)

    def spread():
        save(a, session, tokens)
        assert restore(b, session, tokens).by_tier == {"peer": 700}
        wait_until(lambda: sum(one.tokens for one in trio[2].client().locate(session)) == 1400)

    spread()
    assert c.drop(session)
    assert [restore(cache, session, tokens).ready for cache in caches] == [0, 0, 0]
    spread()
    assert c.delete(session)
    assert [cache.lookup(tokens) for cache in caches] == [0, 0, 0]
    spread()
    trio[2].invalidate(a.spec.name)
    for cache in (a, b):
        with pytest.warns(RuntimeWarning, match="invalidated"):
            assert cache.lookup(tokens) == 0


def test_cluster_shows_all_nodes_and_no_password(trio):
    listed = trio[0].admin_json("cluster")
    assert [node["address"] for node in listed["nodes"]] == sorted(node.tcp for node in trio)
    assert {node["tiers"]["host"]["capacity_bytes"] for node in listed["nodes"]} == {32 * 2**20}
    shown = trio[0].admin("cluster").stdout
    assert f"{trio[0].tcp} *" in shown
    assert shown.count("serving") == 3
    assert "sesame" not in f"{listed}{shown}{trio[0].status()}"
