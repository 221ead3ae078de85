"""Exact bytes between a device and every tier, through a real daemon."""

import asyncio

import pytest

import kvtier
from kvtier.memory.gpu.devices import device_uuids
from tests.device.models import BLOCK, DENSE, GROUPED, MLA, PAGED, Kv, named, restore, save
from tests.device.rigs import IS_REAL, HostRig
from tests.support.daemon import wait_until
from tests.support.identities import assert_only_its_own_identity_hits
from tests.support.kv import CHUNK, tokens_for
from tests.support.state import RECURRENT, assert_state, poisoned_state, state_for

COUNT = 3 * CHUNK + 3 * BLOCK
TOKENS = tokens_for(1, COUNT)
every_layout = pytest.mark.parametrize("spec", [DENSE, PAGED, MLA, GROUPED], ids=lambda s: s.name)


@every_layout
def test_kv_goes_down_the_tiers_and_up_again(daemon, connect, rig, session, spec):
    cache = connect(spec)
    assert save(rig, cache, session, TOKENS) == COUNT
    assert restore(rig, cache, session, TOKENS) == {"gpu": COUNT}
    for tier in ("host", "disk"):
        daemon.move(session, tier)
        assert restore(rig, cache, session, TOKENS) == {tier: COUNT}
    daemon.move(session, "gpu")
    # `move` picks one GPU, and any other is served through host pages.
    served = [restore(rig, cache, session, TOKENS, at) for at in range(len(device_uuids()[:2]))]
    assert {"gpu": COUNT} in served
    assert all(sum(by_tier.values()) == COUNT for by_tier in served)


@every_layout
def test_cpu_and_gpu_workers_read_what_the_other_saved(connect, rig, session, spec):
    cache, other = connect(spec), tokens_for(2, COUNT)
    assert save(rig, cache, session, TOKENS) == COUNT
    assert sum(restore(HostRig(), cache, session, TOKENS).values()) == COUNT
    assert save(HostRig(), cache, f"{session}/cpu", other) == COUNT
    assert restore(rig, cache, f"{session}/cpu", other) == {"host": COUNT}


@pytest.mark.parametrize("route", ["bulk", "streams"])
@pytest.mark.parametrize("spec", [DENSE, GROUPED], ids=lambda spec: spec.name)
def test_a_remote_gpu_worker_shares_kv_with_a_local_one(connect, rig, session, spec, route):
    local, remote, longer = connect(spec), connect(spec, route), tokens_for(1, COUNT + 2 * CHUNK)
    assert save(rig, local, session, TOKENS) == COUNT
    assert sum(restore(rig, remote, session, TOKENS).values()) == COUNT
    assert save(rig, remote, session, longer) == len(longer)
    assert restore(rig, local, session, longer) == {
        "gpu": 3 * CHUNK,
        "host": len(longer) - 3 * CHUNK,
    }


@pytest.mark.parametrize("tier", ["gpu", "host"])
@pytest.mark.parametrize("spec", [DENSE, PAGED], ids=lambda spec: spec.name)
def test_a_restore_writes_only_between_start_and_limit(daemon, connect, rig, session, spec, tier):
    cache, start, limit = connect(spec), CHUNK + BLOCK, 3 * CHUNK - BLOCK
    save(rig, cache, session, TOKENS)
    daemon.move(session, tier)
    assert restore(rig, cache, session, TOKENS, start=start, limit=limit) == {tier: limit - start}


@pytest.mark.parametrize("tier", ["gpu", "host", "disk"])
@pytest.mark.parametrize("spec", [DENSE, PAGED], ids=lambda spec: spec.name)
def test_every_length_against_a_hit_of_the_engine_that_ends_in_mid_chunk(
    daemon, connect, rig, session, spec, tier
):
    cache, unit = connect(spec), spec.block_tokens
    for count in (0, unit, CHUNK - unit, CHUNK, CHUNK + unit, 2 * CHUNK):
        name, tokens = f"{session}/{count}", tokens_for(count, 2 * CHUNK)
        kv = Kv(rig, cache.spec, tokens[:count]).filled().arg if count else None
        assert cache.save(name, tokens, kv).stored == count
        for start in (3 * unit, CHUNK + 3 * unit):
            daemon.move(name, tier)
            loaded = sum(restore(rig, cache, name, tokens, start=start).values())
            assert loaded == max(0, count - start), (count, start)


def test_any_change_of_identity_misses(daemon, spec, session):
    assert sum(assert_only_its_own_identity_hits(daemon, spec, session, "gpu").values()) == 600


def test_devices_are_matched_by_uuid(connect, rig, session):
    if len(device_uuids()) < 2:
        pytest.skip("this needs two GPUs")
    cache, prompts = connect(PAGED), [tokens_for(seed, COUNT) for seed in (3, 4)]
    for device, tokens in enumerate(prompts):
        assert save(rig, cache, f"{session}/{device}", tokens, device) == COUNT
    for device, tokens in enumerate(prompts):
        name = f"{session}/{device}"
        assert restore(rig, cache, name, tokens, device) == {"gpu": COUNT}
        assert sum(restore(rig, cache, name, tokens, 1 - device).values()) == COUNT
    pools = cache._link._transports.current.gpu_pools
    assert [pools[uuid].device.uuid for uuid in device_uuids()[:2]] == device_uuids()[:2]


def test_a_prefetch_goes_to_the_gpu_that_the_cache_last_used(daemon, connect, rig, session):
    cache, device = connect(PAGED), len(device_uuids()[:2]) - 1
    save(rig, cache, session, TOKENS, device)
    daemon.move(session, "disk")
    assert cache.prefetch(session) == COUNT
    wait_until(lambda: daemon.show(session)["kv"][0]["tiers"].get("gpu") == COUNT)
    assert restore(rig, cache, session, TOKENS, device) == {"gpu": COUNT}


@pytest.mark.parametrize("route", ["local", "bulk"])
@pytest.mark.parametrize("is_submitted", [False, True])
def test_a_save_waits_for_a_slow_kernel(connect, rig, session, route, is_submitted):
    cache = connect(PAGED, route)
    # The first round takes the one-time costs, which would hide a race.
    for seed in range(2):
        name, tokens = f"{session}/{seed}", tokens_for(seed, COUNT)
        kv = Kv(rig, cache.spec, tokens)
        for kernel in kv.kernels():
            kernel()
        if is_submitted:
            cache.submit_save(name, tokens, kv.arg).result()
        else:
            cache.save(name, tokens, kv.arg)
        assert sum(restore(rig, cache, name, tokens).values()) == COUNT


@pytest.mark.parametrize("tier", ["gpu", "host"])
def test_a_restore_waits_for_a_kernel_that_reads_its_blocks(daemon, connect, rig, session, tier):
    cache = connect(PAGED)
    save(rig, cache, session, TOKENS)
    daemon.move(session, tier)
    for _ in range(2):
        into = Kv(rig, cache.spec, TOKENS)
        seen = [rig.tensor(into.expected(layer, 0, None)) for layer in range(4)]
        for target, source in zip(seen, into.layers, strict=True):
            rig.assign_slowly(target, source)
        assert cache.restore(session, into.arg).by_tier == {tier: COUNT}
        into.assert_holds(0, COUNT)
        into.assert_holds(0, 0, seen)


@pytest.mark.skipif(IS_REAL, reason="it looks at the stand-in's streams")
def test_an_async_prefill_is_awaited_on_the_loops_stream_alone(daemon, rig, spec):
    device, ran = rig.platform.device(0), []
    device.compute_stream().enqueue(lambda: ran.append("another's work"))
    device.pick_new_stream()

    def prefill(start, end):
        device.compute_stream().enqueue(lambda: ran.append("prefill"))

    async def turn():
        async with kvtier.AsyncClient(daemon.address) as client:
            cache = client.cache(named(DENSE, spec.name))
            await cache.restore(None, Kv(rig, cache.spec, TOKENS).arg, TOKENS, prefill)

    asyncio.run(turn())
    assert ran == ["prefill"]


def test_a_block_without_the_last_tokens_kv_is_never_stored(connect, any_rig, session):
    cache = connect(PAGED)
    kv = Kv(any_rig, cache.spec, TOKENS).filled()
    with pytest.raises(kvtier.InvalidArgument, match="tokens="):
        cache.save(session, TOKENS, kvtier.Paged(kv.layers, kv._tables, block_axis=1))
    sampled = kvtier.Paged(kv.layers, kv._tables, block_axis=1, tokens=COUNT - 1)
    assert cache.save(session, TOKENS, sampled).stored == COUNT - BLOCK
    assert sum(restore(any_rig, cache, session, TOKENS).values()) == COUNT - BLOCK
    assert cache.history(session) == TOKENS


def test_pools_under_pressure_lose_nothing(start_daemon, rig):
    daemon = start_daemon(gpu_memory="2MiB", host_memory="4MiB")
    cache = daemon.cache(PAGED)
    # The last is larger than both pools together.
    prompts = [tokens_for(seed, chunks * CHUNK) for seed, chunks in enumerate([5] * 8 + [64])]
    for number, tokens in enumerate(prompts):
        assert save(rig, cache, str(number), tokens) == len(tokens)
    tiers = set()
    for number, tokens in enumerate(prompts):
        by_tier = restore(rig, cache, str(number), tokens)
        assert sum(by_tier.values()) == len(tokens)
        tiers |= set(by_tier)
    assert {"gpu", "disk"} <= tiers
    gpu = daemon.status()["tiers"]["gpu"]
    assert 0 < gpu["used_bytes"] <= gpu["capacity_bytes"]
    daemon.assert_sound()


@pytest.mark.parametrize("route", ["local", "bulk"])
def test_a_snapshot_goes_down_the_tiers_and_up_again(daemon, connect, rig, session, route):
    cache = connect(RECURRENT, route)
    expected = state_for(TOKENS, cache.spec)
    state = [rig.tensor(tensor) for tensor in poisoned_state()]
    for target, source in zip(state, expected, strict=True):
        rig.assign_slowly(target, rig.tensor(source))
    assert cache.save(session, TOKENS, snapshots={COUNT: state}).stored == COUNT
    for tier in ("gpu", "host", "disk")[route != "local" :]:
        if tier != "gpu":
            daemon.move(session, tier)
        state = [rig.tensor(tensor) for tensor in poisoned_state()]
        assert cache.restore(session, None, state=state).by_tier == {tier: COUNT}
        assert_state(map(rig.read, state), TOKENS, cache.spec)
