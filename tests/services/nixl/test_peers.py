"""Nodes of a fleet that fetch chunks from each other with NIXL."""

import dataclasses

import pytest

from tests.services.nixl import ucx
from tests.support.daemon import wait_until
from tests.support.fleet import Fleet, Valkey
from tests.support.kv import CHUNK, assert_exact, kv_for, poisoned, restore, save, tokens_for

TOKENS = tokens_for(1, 700)


@pytest.fixture(scope="module")
def nodes(endpoint):
    """Two with NIXL, one without, and one whose UCX has no transport in common with theirs."""
    with Valkey() as directory, Fleet(endpoint, directory.url) as fleet:
        with ucx.using(ucx.TCP):
            fleet.start(2, nixl=True, host_memory="192MiB")
        fleet.start()
        with ucx.using(ucx.SHARED_MEMORY):
            fleet.start(nixl=True)
        yield fleet.nodes


def fetch(source, target, spec, session, tokens=TOKENS):
    """The bytes that came with NIXL."""
    save(source.cache(spec), session, tokens)
    before = source.counter("nixl_bytes")
    assert restore(target.cache(spec), session, tokens).by_tier == {"peer": len(tokens)}
    return source.counter("nixl_bytes") - before


def test_chunks_come_with_nixl_where_both_nodes_have_it(nodes, spec, session):
    first, second, plain, apart = nodes
    pairs = [(first, second), (second, first), (first, plain), (plain, first), (first, apart)]
    moved = [
        fetch(source, target, spec, f"{session}{at}", tokens_for(at, 700))
        for at, (source, target) in enumerate(pairs)
    ]
    assert moved == [700 * 256, 700 * 256, 0, 0, 0]
    assert "KV moves over sockets" in apart.log


def test_a_chunk_of_several_pieces_from_the_peer_s_disk(nodes, spec, session):
    (first, second, *_), tokens = nodes, tokens_for(1, CHUNK + 3)
    spec = dataclasses.replace(spec, layers=9, kv_heads=8, head_dim=512)
    kv, into = kv_for(tokens, spec), poisoned(len(tokens), spec)
    first.cache(spec).save(session, tokens, kv)
    first.move(session, "disk")
    before = first.counter("nixl_bytes")
    assert second.cache(spec).restore(session, into, timeout=60).by_tier == {"peer": len(tokens)}
    assert_exact(into, kv, 0, len(tokens))
    assert first.counter("nixl_bytes") - before == len(tokens) * 36 * 2**20 // CHUNK


def test_a_peer_that_stops_or_dies_costs_a_hit_and_nixl_comes_back(nodes, spec, session):
    first, second, *_ = nodes
    cache = second.cache(spec)
    for at, (fail, mend) in enumerate([(first.pause, first.resume), (first.kill, first.start)]):
        name, tokens = f"{session}{at}", tokens_for(at, 700)
        save(first.cache(spec), name, tokens)
        wait_until(lambda name=name, tokens=tokens: cache.lookup(tokens, session_id=name) == 700)
        fail()
        try:
            assert restore(cache, name, tokens, timeout=30).loaded == 0
        finally:
            with ucx.using(ucx.TCP):
                mend()
        first.wait_to_join()
        seeds = iter(range(1000 * (at + 1), 9999))

        def comes_with_nixl(seeds=seeds):
            seed, before = next(seeds), first.counter("nixl_bytes")
            save(first.cache(spec), f"{session} {seed}", tokens_for(seed, 700))
            restore(cache, f"{session} {seed}", tokens_for(seed, 700))
            first.close_clients()
            return first.counter("nixl_bytes") > before

        wait_until(comes_with_nixl, 60)
    for node in (first, second):
        node.assert_sound()
