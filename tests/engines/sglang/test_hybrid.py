"""Models with several pools: sliding windows, recurrent state and indexers."""

import pytest

import kvtier
from tests.engines.sglang.engine import HostPool, StatePool, info, page_hashes, transfer

KEYS = page_hashes(0, 12)


class Stateful(StatePool):
    """As SGLang's Mamba pool with side states, it has only flat pages."""

    def get_page_buffer_meta(self, indices):
        raise NotImplementedError


class Scaled(HostPool):
    """As SGLang's MXFP8 pool, it lists several stretches for an object, and has no flat pages."""

    def get_page_buffer_meta(self, indices):
        addresses, sizes = super().get_page_buffer_meta(indices)
        return [[at + 32, at] for at in addresses], [[size - 32, 32] for size in sizes]

    def get_data_page(self, index, flat=True):
        raise NotImplementedError


class MHATokenToKVPoolHost(HostPool):
    """SGLang goes by this class to decide which ranks write a draft model's KV."""


def trailing(name, pages):
    return transfer(name, KEYS[-pages:], hit_policy="trailing_pages")


def test_a_hit_ends_only_where_every_pool_has_its_part(start):
    side_pools = {"swa": Scaled(), "mamba": Stateful(), "indexer": HostPool(sides=1)}
    engine = start(side_pools=side_pools)

    def ends(*transfers):
        found = engine.storage.batch_exists_v2(KEYS, list(transfers), info(None))
        assert found.kv_hit_pages == max(found.restorable_prefix_pages, default=0)
        return found.restorable_prefix_pages, found.extra_pool_hit_pages

    window, state, index = trailing("swa", 3), trailing("mamba", 1), transfer("indexer", KEYS)
    assert ends(window) == ([], {"kv": 0})
    engine.backup(KEYS[:10])
    assert ends(window) == ([], {"kv": 10, "swa": 0})
    for first, end in [(0, 2), (4, 8), (9, 12)]:
        engine.store_part("swa", KEYS, first, end)
    for end in (2, 5, 8, 12):
        engine.store_part("mamba", KEYS, end - 1, end)
    engine.store_part("indexer", KEYS, 0, 7)

    assert ends(window) == ([1, 2, 7, 8], {"kv": 10, "swa": 8})
    assert ends(window, state) == ([2, 8], {"kv": 10, "swa": 8, "mamba": 8})
    assert ends(window, state, index)[0] == [2]
    assert ends(transfer("swa", KEYS, hit_policy="block_groups"))[0] == list(range(1, 11))
    assert ends(transfer("swa", KEYS, hit_policy="newer")) == ([], {})
    assert [engine.load_part("swa", KEYS, 5, 9), engine.load_part("mamba", KEYS, 7, 8)] == [3, 1]
    assert engine.load_part("indexer", KEYS, 0, 12) == 7


@pytest.mark.parametrize("interface_v1", [0, 1])
def test_a_main_pool_without_bytes_leaves_the_hit_to_the_others(start, interface_v1):
    class LogicalHostPool(HostPool):
        size_per_token = 0

    pools = {"c4": HostPool(), "swa": HostPool()}
    engine = start(LogicalHostPool(sides=0), side_pools=pools, interface_v1=interface_v1)

    def ends(*transfers):
        found = engine.storage.batch_exists_v2(KEYS, list(transfers), info(None))
        return found.restorable_prefix_pages, found.extra_pool_hit_pages["kv"]

    needed = trailing("swa", 1), transfer("c4", KEYS)
    assert engine.backup(KEYS) == 12
    assert ends(*needed) == ends() == ([], 0)
    engine.store_part("c4", KEYS, 0, 9)
    for end in (4, 7, 11):
        engine.store_part("swa", KEYS, end - 1, end)
    assert ends(*needed) == ([4, 7], 7)
    assert (engine.load(KEYS[:7]), engine.load_part("c4", KEYS, 0, 7)) == (7, 7)
    # Nothing says which other pools this lookup is for.
    assert engine.lookup(KEYS) == 0


def test_a_window_without_the_pages_before_it_survives_a_restart(start, make_daemon):
    daemon = make_daemon().start()
    engine = start(address=daemon.address, side_pools={"swa": HostPool()})
    engine.store_part("swa", KEYS, 8, 12)
    daemon.restart()
    assert engine.load_part("swa", KEYS, 8, 12) == 4


def test_beside_mla_only_sharded_pools_are_kept_by_rank(start):
    def rank(number):
        pools = {"indexer": HostPool(), "mamba": StatePool(), "draft": MHATokenToKVPoolHost()}
        config = {"is_mla_model": True, "tp_size": 2, "tp_rank": number}
        return start(HostPool(sides=1), side_pools=pools, config=config)

    first, second = rank(0), rank(1)
    names = ["indexer", "mamba", "draft"]
    for name in names:
        first.store_part(name, KEYS, 0, 2)
    assert [second.load_part(name, KEYS, 0, 2) for name in names] == [2, 0, 0]


def test_a_pool_without_flat_pages_needs_the_zero_copy_calls(start):
    with pytest.raises(kvtier.InvalidArgument, match=r"Scaled has no flat pages.*interface_v1"):
        start(Scaled(), interface_v1=0)
    engine = start(Scaled())
    assert engine.backup(KEYS) == engine.prefetch(KEYS) == 12
    assert engine.storage.batch_get(KEYS[:1], [HostPool().get_dummy_flat_data_page()]) == [None]


def test_pools_that_cannot_be_stored_are_refused_by_name(start):
    class OpaquePool(Scaled):
        def get_page_buffer_meta(self, indices):
            return None

    class PageInterleaveHostPool(HostPool):
        owned_storage_pages = None

    for kind in (OpaquePool, PageInterleaveHostPool):
        with pytest.raises(kvtier.InvalidArgument, match=kind.__name__):
            start(kind())
