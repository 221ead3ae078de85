"""The backend from SGLang's factory, on its host pools, in the layouts that need a GPU to serve."""

import json

import pytest
import torch
from kvtier_bench.sglang import on_cpu  # noqa: F401
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs

from tests.real_engines.sglang.server import LONG_FORM, PAGE

SIZES = {
    "size": 16 * PAGE,
    "page_size": PAGE,
    "layer_num": 3,
    "device": "cpu",
    "enable_memory_saver": False,
}
POOLS = {
    "mha": lambda dtype: memory_pool.MHATokenToKVPool(
        dtype=dtype, head_num=2, head_dim=32, **SIZES
    ),
    "narrow_values": lambda dtype: memory_pool.MHATokenToKVPool(
        dtype=dtype, head_num=2, head_dim=32, v_head_dim=16, **SIZES
    ),
    "mla": lambda dtype: memory_pool.MLATokenToKVPool(
        dtype=dtype, kv_lora_rank=32, qk_rope_head_dim=16, **SIZES
    ),
}
PAGE_FIRST = ["page_first", "page_first_direct"]
LAYOUTS = {
    "mha": ["layer_first", *PAGE_FIRST, "page_head"],
    "narrow_values": PAGE_FIRST,
    "mla": ["layer_first", *PAGE_FIRST],
}


@pytest.fixture
def attach(daemon, session):
    backends = []

    def attach(kind, layout, dtype, **extra):
        settings = {"hicache_mem_layout": layout, "hicache_ratio": 2, "hicache_size": 0}
        with get_context().override_server_args(**settings):
            pool = build_kv_host_pool(kv_pool=POOLS[kind](dtype), page_size=PAGE)
        config = HiCacheStorageConfig(
            **{f"{axis}_rank": 0 for axis in ("tp", "pp", "attn_cp")},
            **{f"{axis}_size": 1 for axis in ("tp", "pp", "attn_cp")},
            is_mla_model=kind == "mla",
            enable_storage_metrics=False,
            is_page_first_layout=layout == "page_first",
            model_name=session,
            extra_config=LONG_FORM | {"address": daemon.address} | extra,
        )
        backends.append(StorageBackendFactory.create_backend("dynamic", config, pool))
        backends[-1].register_mem_pool_host(pool)
        backends[-1].on_host_pools_registered()
        return backends[-1], pool

    yield attach
    for backend in backends:
        backend.close()


def buffers_of(pool):
    return list(pool.kv_buffer) if isinstance(pool.kv_buffer, tuple) else [pool.kv_buffer]


def slots_of(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def page_of(pool, number):
    if isinstance(pool.kv_buffer, tuple):
        rows = (buffer.view(torch.uint8).view(pool.page_num, -1) for buffer in pool.kv_buffer)
        return torch.cat([row[number] for row in rows])
    return pool.get_data_page(number * PAGE).view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("kind", "layout"), [(k, one) for k in LAYOUTS for one in LAYOUTS[k]])
def test_pages_arrive_exact_and_nothing_else_is_written(attach, kind, layout, dtype):
    (writer, source), (reader, target) = (attach(kind, layout, dtype) for _ in range(2))
    for theirs, ours in zip(buffers_of(source), buffers_of(target), strict=True):
        theirs.view(torch.uint8).random_(1, 256)
        ours.view(torch.uint8).zero_()
    keys, info = get_hash_str(list(range(5 * PAGE)), None, PAGE), HiCacheStorageExtraInfo([])
    written, read = [9, 2, 30, 3], [0, 17, 16, 5, 8]

    assert writer.batch_set_v1(keys[:4], slots_of(written), info) == [True] * 4
    assert reader.batch_exists(keys, info) == 4
    assert reader.batch_get_v1(keys, slots_of(read), info) == [True] * 4 + [False]
    for theirs, ours in zip(written, read, strict=False):
        assert torch.equal(page_of(source, theirs), page_of(target, ours))
    touched = sum(buffer.view(torch.uint8).count_nonzero() for buffer in buffers_of(target))
    assert touched == 4 * len(page_of(target, 0))

    if kind != "narrow_values":
        plain, _ = attach(kind, layout, dtype, interface_v1=0)
        pages = plain.batch_get(keys[:4], [target.get_dummy_flat_data_page() for _ in written])
        for page, number in zip(pages, written, strict=True):
            assert torch.equal(page.view(torch.uint8), page_of(source, number))


@pytest.mark.parametrize("name", ["kvtier", "file"])
def test_the_plugin_spells_out_its_own_name_alone(name):
    """As `sglang.Engine` builds its arguments, with no command line."""
    load_plugins()
    arguments = ServerArgs(model_path="dummy", hicache_storage_backend=name)
    arguments.resolve_once()
    view = resolving_view(arguments)
    config = json.loads(view.hicache_storage_backend_extra_config or "{}")
    expected = (True, "dynamic", LONG_FORM) if name == "kvtier" else (False, "file", {})
    assert (view.enable_hierarchical_cache, view.hicache_storage_backend, config) == expected
