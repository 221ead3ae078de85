"""Pages come back exact, by every call, layout, transport and tier."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvtier.client.connectors import pages
from kvtier.memory.views import spans
from tests.engines.sglang.engine import BATCH, LAYERS, PAGE, ROW, HostPool, info, page_hashes
from tests.s3.conftest import bucket, endpoint, node  # noqa: F401
from tests.support.damage import flip

KEYS = page_hashes(0, 20)
PAGE_BYTES = 2 * LAYERS * PAGE * ROW * 2


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
@pytest.mark.parametrize("sides", [1, 2])
def test_zero_copy_and_plain_calls_read_each_others_pages(start, layout, sides):
    engines = [start(HostPool(layout, sides), interface_v1=flag) for flag in (0, 1)]
    for seed, writer in enumerate(engines):
        keys = page_hashes(seed, 20)
        assert writer.prefetch(keys) == 0
        assert writer.backup(keys) == 20
        assert [reader.prefetch(page_hashes(seed, 25)) for reader in engines] == [20, 20]


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
@pytest.mark.parametrize(("way", "counter"), [("auto", "bulk_bytes"), ("streams", "stream_bytes")])
def test_remote_transports(start, daemon, monkeypatch, layout, way, counter):
    monkeypatch.setenv("KVTIER_TRANSPORT", way)
    remote, before = start(HostPool(layout), address=daemon.tcp), daemon.counter(counter)
    assert remote.backup(KEYS) == remote.prefetch(KEYS) == 20
    assert daemon.counter(counter) > before
    monkeypatch.delenv("KVTIER_TRANSPORT")
    assert start(HostPool(layout)).prefetch(KEYS) == 20


def test_addresses_across_all_of_memory_make_views():
    far = spans.Spans([[2**20], [2**46], [2**20 + 64]], [64], None)
    views = spans.views_of_spans(far, PAGE, 2 * PAGE, writable=True)
    assert [view.tokens // PAGE for view in views] == [3, 5]


def test_single_pages(start):
    engine = start(interface_v1=0)
    storage, page = engine.storage, torch.randn(PAGE_BYTES // 2).half()
    assert (storage.exists("a"), storage.get("a")) == (False, None)
    assert storage.set("a", page) and storage.exists("a")
    assert torch.equal(storage.get("a"), page)
    target = torch.zeros_like(page)
    assert storage.get("a", target) is target and torch.equal(target, page)


@pytest.mark.parametrize("way", ["unix", "tcp"])
def test_pages_in_tensors_that_lie_far_apart(start, daemon, monkeypatch, way):
    monkeypatch.setattr(spans, "_MAX_BLOCKS", 3)
    engine = start(address=getattr(daemon, way))
    assert engine.backup(KEYS) == engine.prefetch(KEYS) == 20


@pytest.mark.parametrize("count", [1, BATCH - 1, BATCH, BATCH + 1])
def test_a_hit_ends_at_the_first_missing_page(start, count):
    engine = start()
    engine.backup(KEYS[:count])
    engine.backup(KEYS[count + 1 :], KEYS[: count + 1])
    assert engine.lookup(KEYS) == engine.load(KEYS) == count
    assert engine.prefetch(KEYS[count + 1 :], KEYS[: count + 1]) == 19 - count
    engine.backup(KEYS[count : count + 1], KEYS[:count])
    assert engine.prefetch(KEYS) == 20


def test_the_prefix_keys_decide_no_hit(start):
    """SGLang leaves the last matched node out of a prefetch's prefix."""
    told, untold = start(), start()
    untold.passes_prefix = False
    told.backup(KEYS[:11])
    untold.backup(KEYS[5:], KEYS[:5])
    for engine in (told, untold):
        assert engine.prefetch(KEYS) == 20
        assert engine.prefetch(KEYS[9:], KEYS[:3]) == 11
        assert engine.prefetch(KEYS[9:], page_hashes("other", 4)) == 11


def test_a_stored_page_is_not_sent_again(start, daemon):
    engine = start()
    engine.backup(KEYS[:12])
    before = daemon.counter("saved_bytes")
    assert engine.backup(KEYS) == 20
    assert daemon.counter("saved_bytes") - before == 8 * PAGE_BYTES


def test_more_keys_than_one_call_takes(start, monkeypatch):
    monkeypatch.setattr(pages, "_CALL_KEYS", 3)
    engine = start()
    assert engine.backup(KEYS) == engine.prefetch(page_hashes(0, 30)) == 20


def test_a_key_twice_in_one_call(start):
    engine, keys = start(), [KEYS[0], KEYS[1], KEYS[0], KEYS[0]]
    assert engine.backup(keys) == engine.prefetch(keys) == 4


def test_engines_that_race_for_the_same_pages(start, daemon):
    def work(engine):
        engine.passes_prefix = engines.index(engine) % 2
        return [(engine.backup(keys), engine.prefetch(keys)) for keys in sequences]

    sequences = [[*KEYS[:5], *page_hashes(seed, 12)] for seed in range(1, 5)]
    engines = [start(HostPool(pages=24)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, engines)) == [[(17, 17)] * 4] * 4
    daemon.assert_sound()


def test_from_disk_after_a_restart_and_past_damage(start, make_daemon):
    # One call's pages are more than a connection may hold, so they go window by window.
    daemon = make_daemon(host_memory="512KiB", compression="off").start()
    engine, keys = start(address=daemon.address), page_hashes(0, 40)
    assert engine.backup(keys) == 40
    daemon.restart()
    assert engine.prefetch(keys) == 40
    assert daemon.counter("hit_tokens.disk") == 40 * PAGE

    daemon.stop()
    flip(daemon.data_dir / "kv/extents.0", engine.kv_of(keys[13])[:64])
    daemon.start()
    assert engine.prefetch(keys) == engine.lookup(keys) == 13
    assert engine.backup(keys) == engine.prefetch(keys) == 40
    daemon.assert_sound()


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_tails_leave_before_heads(start, make_daemon, policy):
    daemon = make_daemon(host_memory="1MiB", disk_size=0, policy=policy).start()
    engine = start(address=daemon.address)
    sequences = [page_hashes(seed, 20) for seed in range(4)]
    for keys in sequences:
        engine.backup(keys)
    reachable = [engine.lookup(keys) for keys in sequences]
    assert sum(reachable) == daemon.status()["tiers"]["host"]["chunks"] < 80
    assert any(0 < count < 20 for count in reachable)
    assert [engine.prefetch(keys) for keys in sequences] == reachable
    daemon.assert_sound()


def test_another_daemon_finds_pages_in_s3_wherever_it_starts(start, node, model):  # noqa: F811
    first, second = node(), node()
    start(address=first.address).backup(KEYS[:12])
    first.flush()
    engine = start(address=second.address)
    assert engine.prefetch(KEYS[7:], KEYS[:2]) == 5
    assert engine.prefetch(KEYS) == 12
    assert second.counter("hit_tokens.s3") == 12 * PAGE
    second.assert_sound()

    first.invalidate(model)
    second.flush()
    assert start(address=second.address).prefetch(KEYS) == 0


def test_empty_work_does_nothing(start):
    storage, nothing = start().storage, torch.zeros(0, dtype=torch.int64)
    assert storage.batch_exists([]) == 0
    assert storage.batch_get_v1([], nothing, info(None)) == storage.batch_get([]) == []
    assert storage.batch_set_v1([], nothing) == []
    assert storage.batch_set([], [])
