"""The layer-wise API, on a device and on the CPU."""

import asyncio
import gc
import os
import threading
import time
from unittest import mock

import pytest

import kvtier
from kvtier.client.transfer.save import SaveCall
from kvtier.memory import copy
from tests.device.models import BLOCK, DENSE, GROUPED, PAGED, Kv, named, restore, save
from tests.device.rigs import HostRig
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, tokens_for
from tests.support.workers import within

COUNT = 3 * CHUNK + 3 * BLOCK
TOKENS = tokens_for(1, COUNT)
both_kinds = pytest.mark.parametrize("spec", [DENSE, GROUPED], ids=lambda spec: spec.name)


def forward(handle, kv):
    for layer, kernel in enumerate(kv.kernels()):
        kernel()
        handle.layer_computed(layer)


def restore_layers(rig, cache, session, tokens, **options):
    """A forward pass that reads each layer right after `wait_layer`, and must see exact bytes."""
    into = Kv(rig, cache.spec, tokens)
    seen = [rig.tensor(into.expected(layer, 0, 0)) for layer in range(4)]
    with cache.restore_layers(session, into.arg, **options) as handle:
        for layer in range(4):
            handle.wait_layer(layer)
            rig.assign_slowly(seen[layer], into.layers[layer])
        into.assert_holds(options.get("start", 0), handle.ready, seen)
        got = handle.wait()
    assert got.ready == handle.ready == options.get("start", 0) + got.loaded
    return got.by_tier


@both_kinds
@pytest.mark.parametrize("route", ["local", "bulk"])
def test_a_save_takes_each_layer_after_its_kernel(connect, any_rig, session, spec, route):
    cache = connect(spec, route)
    for seed in range(2):
        name, tokens = f"{session}/{seed}", tokens_for(seed, COUNT)
        kv = Kv(any_rig, cache.spec, tokens)
        with cache.save_layers(name, tokens, kv.arg) as handle:
            forward(handle, kv)
            assert cache.lookup(tokens) == 0
            saved = handle.wait()
        assert (saved.version, saved.stored) == (1, COUNT) and handle.wait() is saved
        assert sum(restore_layers(any_rig, cache, name, tokens).values()) == COUNT


@both_kinds
@pytest.mark.parametrize("tier", ["gpu", "host", "disk"])
def test_compute_waits_for_its_layer(daemon, connect, rig, session, spec, tier):
    cache = connect(spec)
    save(rig, cache, session, TOKENS)
    daemon.move(session, "host" if tier == "disk" else tier)
    restore(rig, cache, session, TOKENS)  # The one-time costs would hide a race.
    if tier == "disk":
        daemon.move(session, tier)
    into = Kv(rig, cache.spec, TOKENS)
    with rig.undisturbed():
        handle = cache.restore_layers(session, into.arg, start=BLOCK)
        for layer in range(4):
            handle.wait_layer(layer)
        into.assert_holds(BLOCK, COUNT)
    assert handle.wait() == kvtier.Restored(COUNT, COUNT - BLOCK, 0, {tier: COUNT - BLOCK}, 1)


def test_an_early_layer_computes_while_later_ones_load(connect, session):
    cache, rig = connect(DENSE), HostRig()
    save(rig, cache, session, TOKENS)
    into, permits, real = Kv(rig, cache.spec, TOKENS), threading.Semaphore(0), copy.copy_on_host

    def with_a_permit(*arguments, **options):
        assert permits.acquire(timeout=60)
        real(*arguments, **options)

    with (
        mock.patch.object(copy, "copy_on_host", with_a_permit),
        cache.restore_layers(session, into.arg) as handle,
    ):
        permits.release()
        handle.wait_layer(0)
        first, last = into.layers[0].copy(), into.layers[3].copy()
        permits.release(3)
    assert (first == into.expected(0, 0, COUNT)).all() and (last == into.expected(3, 0, 0)).all()
    into.assert_holds(0, COUNT)


def test_a_window_is_committed_only_once_its_copies_are_over(connect, rig, session):
    cache, reader, real = connect(PAGED), connect(PAGED), SaveCall.send
    kv, seen = Kv(rig, cache.spec, TOKENS), []

    def and_then_read(*arguments, **options):
        stored = real(*arguments, **options)
        seen.append(restore(HostRig(), reader, None, TOKENS, tokens=TOKENS))
        return stored

    with (
        mock.patch.object(SaveCall, "send", and_then_read),
        cache.save_layers(session, TOKENS, kv.arg) as handle,
    ):
        forward(handle, kv)
    assert sum(seen[0].values()) >= 3 * CHUNK


def test_a_window_may_span_both_pools(daemon, connect, rig, session):
    cache = connect(PAGED)
    save(rig, cache, session, TOKENS[: 2 * CHUNK])
    save(HostRig(), cache, session, TOKENS)
    by_tier = restore_layers(rig, cache, session, TOKENS)
    assert by_tier == {"gpu": 2 * CHUNK, "host": COUNT - 2 * CHUNK}


def test_a_miss_is_a_handle_with_nothing_ready(connect, any_rig, session):
    cache = connect(PAGED)
    cache.save(session, TOKENS)
    assert restore_layers(any_rig, cache, session, TOKENS) == {}


def test_small_pools_serve_many_handles_at_once(start_daemon, rig):
    daemon = start_daemon(gpu_memory="1MiB", host_memory="4MiB")
    cache = daemon.cache(PAGED, timeout=100)
    for seed, memory in ((0, rig), (10, HostRig())):
        batch = {str(at): tokens_for(at, 20 * CHUNK) for at in range(seed, seed + 3)}
        with within(50):
            kvs = {name: Kv(memory, PAGED, tokens) for name, tokens in batch.items()}
            handles = {name: cache.save_layers(name, batch[name], kvs[name].arg) for name in batch}
            for name, handle in handles.items():
                forward(handle, kvs[name])
            assert [handle.wait().stored for handle in handles.values()] == [20 * CHUNK] * 3
            kvs = {name: Kv(memory, PAGED, tokens) for name, tokens in batch.items()}
            handles = {name: cache.restore_layers(name, kvs[name].arg) for name in batch}
            for name, handle in handles.items():
                assert handle.wait().ready == 20 * CHUNK
                kvs[name].assert_holds(0, 20 * CHUNK)
    daemon.assert_sound()


@pytest.mark.parametrize("route", ["local", "bulk"])
def test_a_slow_model_does_not_use_up_the_timeout(connect, session, route):
    cache, rig = connect(PAGED, route), HostRig()
    kv, hour = Kv(rig, cache.spec, TOKENS), mock.Mock(monotonic=lambda: time.monotonic() + 3600)
    handle = cache.save_layers(session, TOKENS, kv.arg, timeout=20)
    with mock.patch("kvtier.wire.deadline.time", hour):
        forward(handle, kv)
        assert handle.wait().stored == COUNT


@pytest.mark.parametrize("how", ["closed", "dropped", "raised", "a layer short"])
def test_an_abandoned_save_stores_no_kv_and_leaks_no_lease(daemon, connect, any_rig, session, how):
    cache = connect(PAGED)
    kv = Kv(any_rig, cache.spec, TOKENS)
    handle = cache.save_layers(session, TOKENS, kv.arg)
    for layer in range(3):
        handle.layer_computed(layer)
    assert daemon.status()["leases"] == 1
    if how == "closed":
        handle.close()
    elif how == "raised":
        with pytest.raises(ZeroDivisionError), handle:
            handle.layer_computed(3)
            raise ZeroDivisionError
    elif how == "a layer short":
        with pytest.raises(kvtier.InvalidArgument, match="layer 3 was never"), handle:
            pass
    if how == "dropped":
        del handle
        gc.collect()
    else:
        with pytest.raises(kvtier.InvalidArgument, match="closed"):
            handle.wait()
    daemon.assert_idle()
    assert cache.lookup(TOKENS, session_id=session) == 0
    assert save(any_rig, cache, session, TOKENS) == COUNT
    assert sum(restore(any_rig, cache, session, TOKENS).values()) == COUNT


def test_a_restores_lease_ends_with_its_copy(daemon, connect, any_rig, session):
    cache = connect(PAGED)
    save(any_rig, cache, session, TOKENS)
    into = Kv(any_rig, cache.spec, TOKENS)
    cache.restore_layers(session, into.arg)
    daemon.assert_idle()
    into.assert_holds(0, COUNT)
    wait_until(lambda: all(thread.name != "kvtier-restore" for thread in threading.enumerate()))


def test_misuse_is_refused(connect, session):
    cache, rig = connect(PAGED), HostRig()
    kv = Kv(rig, cache.spec, TOKENS).filled()
    with pytest.raises(kvtier.SessionNotFound):
        cache.restore_layers(session, kv.arg)
    with cache.save_layers(session, TOKENS, kv.arg) as saving:
        for layer in (2, 0, 3, 1):
            saving.layer_computed(layer)
        for layer, message in ((0, "already"), (4, "at most 3"), ("0", "layer")):
            with pytest.raises(kvtier.InvalidArgument, match=message):
                saving.layer_computed(layer)
    with pytest.raises(kvtier.Conflict):
        cache.save_layers(session, tokens_for(2, COUNT), kv.arg)
    with cache.restore_layers(session, kv.arg) as loading:
        assert loading.ready == COUNT
        with pytest.raises(kvtier.InvalidArgument, match="at most 3"):
            loading.wait_layer(4)
    with pytest.raises(kvtier.InvalidArgument, match="closed"):
        loading.wait_layer(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_handle_and_pool_alone(connect, rig, session):
    cache = connect(PAGED)
    kv = Kv(rig, cache.spec, TOKENS)
    transport = cache._link._transports.current
    with cache.save_layers(session, TOKENS, kv.arg) as handle:
        if not (child := os.fork()):
            code = 1
            try:
                with pytest.raises(kvtier.InvalidArgument, match="fork"):
                    handle.wait()
                handle.close()
                code = int(transport._gpu_pools is not None)
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        forward(handle, kv)
    assert restore(rig, cache, session, TOKENS) == {"gpu": COUNT}


def test_the_async_cache_mirrors_it(daemon, any_rig, session):
    spec = named(PAGED, session)
    kv, into = Kv(any_rig, spec, TOKENS), Kv(any_rig, spec, TOKENS)

    async def turn():
        async with kvtier.AsyncClient(daemon.address) as client:
            cache = client.cache(spec)
            async with await cache.save_layers(session, TOKENS, kv.arg) as saving:
                forward(saving, kv)
                assert (await saving.wait()).stored == COUNT
            async with await cache.restore_layers(session, into.arg) as loading:
                for layer in range(4):
                    await loading.wait_layer(layer)
                into.assert_holds(0, loading.ready)
                assert (await loading.wait()).ready == loading.ready == COUNT

    asyncio.run(turn())


def test_a_cancelled_start_ends_only_when_its_copies_have(daemon, connect, session):
    cache, rig = connect(DENSE), HostRig()
    save(rig, cache, session, TOKENS)
    into, real = Kv(rig, cache.spec, TOKENS), copy.copy_on_host

    def slow(*arguments, **options):
        time.sleep(0.05)
        real(*arguments, **options)

    async def cancel():
        async with kvtier.AsyncClient(daemon.address) as client:
            task = asyncio.create_task(client.cache(cache.spec).restore_layers(session, into.arg))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            into.assert_holds(0, COUNT)

    with mock.patch.object(copy, "copy_on_host", slow):
        asyncio.run(cancel())
