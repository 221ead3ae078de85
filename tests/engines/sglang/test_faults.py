"""After the start, nothing raises: SGLang's threads would end."""

import dataclasses
import sys
from functools import partial

import pytest
import torch

import kvtier
from kvtier.client.connection.lease import ClientLease
from kvtier.engines.sglang import guard
from kvtier.wire.messages import encode_spec
from kvtier.wire.v1 import cache_pb2, pages_pb2
from tests.engines.sglang.engine import PAGE, HostPool, info, page_hashes, transfer
from tests.support.daemon import wait_until

KEYS = page_hashes(0, 4)


def assert_all_miss(engine):
    assert engine.lookup(KEYS) == engine.load(KEYS) == engine.backup(KEYS) == 0
    storage, sent = engine.storage, [transfer("kv", KEYS, engine.allocate(4))]
    assert storage.batch_exists_v2(KEYS, sent).kv_hit_pages == 0
    assert storage.batch_get_v2(sent) == storage.batch_set_v2(sent) == {"kv": [False] * 4}
    assert storage.batch_get(KEYS) == [None] * 4
    assert not storage.set("a", engine.pools["kv"].get_dummy_flat_data_page())


def test_a_daemon_that_comes_late_dies_and_returns(start, make_daemon, caplog):
    daemon = make_daemon()
    engine = start(address=daemon.address)
    assert_all_miss(engine)
    assert caplog.text.count(daemon.address) == 1
    daemon.start()
    wait_until(lambda: engine.backup(KEYS) == 4)
    daemon.flush()

    assert engine.lookup(KEYS) == 4
    daemon.kill()
    assert_all_miss(engine)
    assert caplog.text.count(daemon.address) == 2
    daemon.start()
    wait_until(lambda: engine.prefetch(KEYS) == 4)
    daemon.assert_sound()


def test_a_hung_daemon_costs_one_wait(start, make_daemon, monkeypatch):
    daemon, now = make_daemon().start(), 0.0
    monkeypatch.setattr(guard, "PAUSE_SECONDS", 3600.0)
    monkeypatch.setattr(guard, "Breaker", partial(guard.Breaker, clock=lambda: now))

    def after_a_pause(call):
        nonlocal now
        now += 3600
        return call(KEYS)

    engine = start(address=daemon.address, timeout=1)
    wait_until(lambda: after_a_pause(engine.backup) == 4)
    daemon.pause()
    assert engine.lookup(KEYS) == 0
    daemon.resume()
    # It would hit, if it asked.
    assert_all_miss(engine)
    wait_until(lambda: after_a_pause(engine.prefetch) == 4)


def test_a_save_that_breaks_off_stores_nothing_and_leaks_nothing(start, monkeypatch, caplog):
    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(ClientLease, "send", lambda *_: 1 / 0)
        assert engine.backup(KEYS) == 0
    assert "ZeroDivisionError" in caplog.text
    assert (engine.lookup(KEYS), engine.backup(KEYS), engine.prefetch(KEYS)) == (0, 4, 4)


def test_bad_calls_are_misses_that_touch_no_memory(start):
    engine = start()
    engine.backup(KEYS)
    storage, slots, size = engine.storage, engine.allocate(4), engine.pools["kv"].size
    for bad in (slots[1:], slots + size, slots - size, slots + 1, None, slots.tolist()):
        assert storage.batch_get_v1(KEYS, bad) == storage.batch_set_v1(KEYS, bad) == [False] * 4
    assert storage.batch_get_v1(KEYS, slots[:PAGE].repeat(4)) == [False] * 4
    for keys in ([7] * 4, [""] * 4, ["x" * 200] * 4):
        assert storage.batch_exists(keys) == 0
        assert storage.batch_set_v1(keys, slots, info(KEYS)) == [False] * 4
    assert storage.batch_get_v2([transfer("unknown", KEYS, slots)]) == {"unknown": [False] * 4}
    page = engine.pools["kv"].get_dummy_flat_data_page()
    for pages in ([page[1:]], [page, page], [torch.zeros(2 * len(page)).half()[::2]], ["page"]):
        assert storage.batch_get(KEYS[:1], pages) == [None]
    assert not storage.batch_set(KEYS, [page]) and not storage.set("a", None)
    engine.check([], slots)
    assert engine.prefetch(KEYS) == 4
    storage.close()
    assert_all_miss(engine)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("timeout", {"timeout": 0}),
        ("timeout", {"timeout": "5s"}),
        ("revision", {"revision": 7}),
        ("salt", {"salt": None}),
        ("address", {"address": 7}),
        ("served-model-name", {"model": ""}),
    ],
)
def test_bad_settings_stop_the_start(start, named, options):
    with pytest.raises(kvtier.InvalidArgument, match=named):
        start(**options)


def test_likely_mistakes_are_pointed_out(start, caplog):
    start(backend_name="kvtier", hicache_storage_pass_prefix_keys=True)
    assert caplog.text == ""
    start(HostPool(page_size=1), adress="host:1")
    assert "'adress'" in caplog.text and "--page-size" in caplog.text


def test_a_server_whose_weights_cannot_be_found_does_not_start(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.scheduler", sys)
    with pytest.raises(kvtier.InvalidArgument, match="can't find the weights"):
        start()


@pytest.mark.parametrize(
    ("named", "keys", "block_tokens"),
    [("number of keys", [], 256), ("1 to 128", [b""], 256), ("block_tokens", [b"a"], 16)],
)
def test_the_daemon_checks_for_itself(daemon, spec, named, keys, block_tokens):
    spec = encode_spec(dataclasses.replace(spec, block_tokens=block_tokens))
    pages = pages_pb2.PageKeys(binding=cache_pb2.Binding(spec=spec), keys=keys)
    with pytest.raises(kvtier.InvalidArgument, match=named):
        daemon.call(pages_pb2.SavePagesRequest(pages=pages), pages_pb2.PageLease)


def test_retiring_an_epoch_twice_invalidates_once(start, daemon, spec, model):
    engine = start()
    engine.backup(KEYS)
    spec = encode_spec(dataclasses.replace(spec, name=model))
    epoch = daemon.call(cache_pb2.BindRequest(spec=spec), cache_pb2.BindResponse)["epoch"]
    request = pages_pb2.RetirePagesRequest(binding=cache_pb2.Binding(spec=spec, epoch=int(epoch)))
    first, second = (daemon.call(request, pages_pb2.RetirePagesResponse)["epoch"] for _ in range(2))
    assert epoch != first == second
    assert engine.prefetch(KEYS) == 0
