"""Compressed KV, rings, context parallelism, and the groups of vLLM's later releases."""

from types import SimpleNamespace

import pytest

import kvtier
from tests.engines.vllm import stubs
from tests.engines.vllm.configs import engine_config, full, layer_spec, pool_config, sliding
from tests.engines.vllm.stubs import package
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)
MORE = tokens_for(2, 30)
DECODE = "parallel_config.decode_context_parallel_size"


def test_of_a_narrow_window_only_the_end_of_each_block_is_kept(start, session, daemon):
    """DeepSeek V4's: compressed KV, its window, and the states of its two compressors."""
    narrow = [sliding(128, block_size=64), sliding(8, block_size=4), sliding(128, block_size=8)]
    specs = [full(block_size=256), *narrow]
    first = start(specs=specs, budget=400).run(PROMPT, 200, session)
    tokens = [kv["size_bytes"] // (2 * 256 * 8) for kv in daemon.show(session)["kv"]]
    # The scripted pool gives every block the bytes of the largest.
    assert sorted(tokens) == [3, 3 * 2, 3 * 2, 3 * 16]
    engine = start(specs=specs)
    assert engine.run(PROMPT[:300] + MORE, 2).promised == 256
    assert engine.run(first.all_token_ids + MORE, 2, session).promised == 768
    assert engine.failed_requests == 0


def test_what_vllm_rebuilds_after_a_hit_is_not_kept():
    ring = layer_spec("CircularBufferSpec", 4, prefix_cacheable=False)
    specs = [ring, full(), sliding(128, prefix_cacheable=False)]
    pool = pool_config(specs, [["a"], ["b"], ["c"]], 8, 1)
    geometry = package.geometry.measure(engine_config("model", {}, {}), pool)
    assert [part.groups for part in geometry.parts] == [(1,)]
    assert not geometry.has_one_table


def later_group(manager, **params):
    return SimpleNamespace(
        manager_cls=type(manager, (), {}),
        manager_config=SimpleNamespace(params=SimpleNamespace(**params)),
        kv_cache_specs={"layer": layer_spec("AttentionSpec")},
        block_size=16,
        dcp_sharded=not params,
        prefix_cacheable=True,
        enable_kv_transfer=True,
        host_resident=False,
    )


def test_a_later_release_s_groups_go_by_their_managers():
    config = engine_config("model", {}, {DECODE: 4})
    window = later_group("SlidingWindowManager", sliding_window=100, extra_retained_tokens=2)
    pool = SimpleNamespace(kv_cache_groups=[later_group("FullAttentionManager"), window])
    groups = package.groups.read_groups(config, pool)
    assert [(it.block_tokens, it.window.window_tokens) for it in groups] == [(64, 0), (16, 102)]
    pool.kv_cache_groups.append(later_group("RSWAManager"))
    with pytest.raises(kvtier.InvalidArgument, match=r"does not know \(RSWAManager\)"):
        package.groups.read_groups(config, pool)


@pytest.mark.parametrize(("decode", "ranks"), [(1, [0, 1, 0, 1]), (2, [0, 1, 2, 3])])
def test_prefill_ranks_hold_the_same_kv_unless_decode_splits_it(monkeypatch, decode, ranks):
    config, places = engine_config("model", {}, {DECODE: decode}), []
    for number in range(4):
        for group, rank in zip(("prefill_group", "tensor_group"), divmod(number, 2), strict=True):
            monkeypatch.setattr(stubs, group, SimpleNamespace(rank_in_group=rank, world_size=2))
        monkeypatch.setattr(stubs, "pipeline", SimpleNamespace(rank_in_group=0, world_size=1))
        places.append(package.worker.placement.place(config, SimpleNamespace(kv_tp_replicas=1)))
    assert [place.rank for place in places] == ranks
    assert all(bool(place.token_split) == (decode > 1) for place in places)
