"""All that changes a page's bytes is in its key, and nothing else is."""

import logging
import secrets

import torch

from kvtier.core.page_keys import page_key
from tests.engines.sglang.engine import HostPool, page_hashes
from tests.engines.sglang.scheduler import Scheduler
from tests.support.tls import NetworkDaemon

KEYS = page_hashes(0, 3)
GOLDEN = "9bd2a112d9d192e0616b8c8290e6aabd021257e46e2e789b6b76742d70616765"


def tagged():
    pool = HostPool()
    pool.storage_format_tag = "hnd"
    return pool


def test_the_stored_key_never_changes():
    assert page_key(bytes(32), b"page").hex() == GOLDEN


def test_each_difference_is_a_miss(start, model):
    differences = [
        {},
        {"model": model + "2"},
        {"revision": "v2"},
        {"salt": "v2"},
        {"pool": HostPool("layer_first")},
        {"pool": HostPool(dtype=torch.bfloat16)},
        {"pool": HostPool(page_size=32, sides=1)},
        {"pool": tagged()},
        *(
            {"config": {f"{kind}_size": 2, f"{kind}_rank": rank}}
            for kind in ("tp", "pp", "attn_cp")
            for rank in (0, 1)
        ),
    ]
    engines = [start(**options) for options in differences]
    for engine, options in zip(engines, differences, strict=True):
        engine.weights = str(options)
        assert engine.prefetch(KEYS) == 0, options
        engine.backup(KEYS)
    assert [engine.prefetch(KEYS) for engine in engines] == [3] * len(engines)


def test_data_parallel_ranks_and_pools_of_any_size_share(start):
    start().backup(KEYS)
    assert start(HostPool(pages=7), config={"dp_rank": 3}).prefetch(KEYS) == 3


def test_mla_is_stored_once_for_all_tensor_ranks(start, daemon):
    def mla(**config):
        return start(HostPool(sides=1), config={"is_mla_model": True} | config)

    mla(tp_size=2).backup(KEYS)
    before = daemon.counter("saved_bytes")
    for engine in (mla(tp_size=2, tp_rank=1), mla(tp_size=8, tp_rank=5)):
        assert engine.prefetch(KEYS) == engine.backup(KEYS) == 3
    assert daemon.counter("saved_bytes") == before
    assert mla(pp_size=2, pp_rank=1).prefetch(KEYS) == 0


def test_without_a_scheduler_an_invalidate_lasts_until_a_restart(start, daemon, model, caplog):
    old = start()
    old.backup(KEYS)
    assert daemon.invalidate(model)["chunks"] == 3
    assert old.prefetch(KEYS) == old.load(KEYS) == old.backup(KEYS) == 0
    assert caplog.text.count("restart it") == 1
    new = start()
    assert (new.prefetch(KEYS), new.backup(KEYS), new.prefetch(KEYS)) == (0, 3, 3)


def test_tenants_are_apart_and_a_worker_clears_nobody(start, tmp_path, monkeypatch, caplog, model):
    tokens = {name: secrets.token_urlsafe(24) for name in ("it admin", "ann worker", "bo worker")}
    (tmp_path / "tokens").write_text("".join(f"{name} {t}\n" for name, t in tokens.items()))
    daemon = NetworkDaemon({"token": tokens["it admin"]}, tokens_file=tmp_path / "tokens")

    def engine(token):
        monkeypatch.setenv("KVTIER_TOKEN", token)
        return start(address=daemon.tcp, scheduler=Scheduler())

    try:
        daemon.start()
        ann, bo, stranger = map(engine, (tokens["ann worker"], tokens["bo worker"], "x" * 24))
        assert ann.backup(KEYS) == ann.prefetch(KEYS) == 3
        assert bo.prefetch(KEYS) == stranger.prefetch(KEYS) == stranger.backup(KEYS) == 0
        assert bo.backup(KEYS) == 3

        with caplog.at_level(logging.WARNING):
            assert ann.scheduler.call("ClearHiCacheReqInput", ann.storage.clear)
        assert f"kvtier-admin invalidate {model}" in caplog.text
        assert (ann.prefetch(KEYS), bo.prefetch(KEYS)) == (3, 3)
        daemon.invalidate(model)
        assert (ann.prefetch(KEYS), ann.backup(KEYS), ann.prefetch(KEYS)) == (0, 3, 3)
    finally:
        daemon.close()
