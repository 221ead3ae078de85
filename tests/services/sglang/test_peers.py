"""SGLang's pages move between the nodes of a fleet."""

from contextlib import closing

from tests.engines.sglang.engine import PAGE, Engine, StatePool, page_hashes
from tests.support.daemon import wait_until
from tests.support.fleet import Fleet, Valkey


def test_pages_come_from_a_peer_wherever_the_search_starts(endpoint, session):
    keys = page_hashes(0, 14)
    with Valkey() as directory, Fleet(endpoint, directory.url) as fleet:
        nodes = fleet.start(2)
        writer, reader = (Engine(node.address, session) for node in nodes)
        with closing(writer.storage), closing(reader.storage):
            assert writer.backup(keys[:12]) == 12
            wait_until(lambda: reader.prefetch(keys[9:], keys[:2]) == 3)
            assert reader.prefetch(keys) == 12
        assert nodes[1].counter("hit_tokens.peer") == 12 * PAGE
        for node in nodes:
            node.assert_sound()


def test_the_latest_state_comes_from_a_peer(endpoint, session):
    keys = page_hashes(0, 40)
    with Valkey() as directory, Fleet(endpoint, directory.url) as fleet:
        nodes = fleet.start(2)
        writer, reader = (
            Engine(node.address, session, side_pools={"mamba": StatePool()}) for node in nodes
        )
        with closing(writer.storage), closing(reader.storage):
            for end in (3, 7, 40):
                writer.store_turn(keys, end)
            wait_until(lambda: reader.resume(keys[:39]) == 7)
        assert nodes[1].counter("hit_tokens.peer") and not nodes[1].counter("hit_tokens.s3")
        for node in nodes:
            node.assert_sound()
