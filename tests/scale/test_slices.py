"""Work on the whole index gives the loop turns. The clock here counts readings, not seconds."""

import asyncio
import dataclasses
import itertools
import os
import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest

from kvtier.cache.backends import write_back
from kvtier.cache.backends.write_queue import Demand
from kvtier.core.sharded import Sharded
from kvtier.eventloop import slices
from kvtier.server.config.settings import Settings
from kvtier.server.maintenance import accounts
from kvtier.server.maintenance.verify import verify
from kvtier.transfer.base import targets
from kvtier.transfer.keys import own_chunks
from kvtier.wire.deadline import Deadline
from tests.support.core import in_core
from tests.support.daemon import Daemon
from tests.support.kv import SPEC, save, tokens_for

SMALL = dataclasses.replace(SPEC, chunk_tokens=1)
SESSIONS, SESSION_CHUNKS = 20, 100
CHUNKS = SESSIONS * SESSION_CHUNKS
SLICE_ITEMS = 100


@pytest.fixture(scope="module")
def _filled():
    daemon = Daemon(host_memory="64MiB").start()
    cache = daemon.cache(SMALL)
    for number in range(SESSIONS):
        save(cache, str(number), tokens_for(number, SESSION_CHUNKS))
    assert daemon.stop() == 0
    yield daemon.data_dir
    daemon.close()


@pytest.fixture
def restarted(_filled, tmp_path, monkeypatch):
    """Runs a coroutine function with the core, as a daemon finds it at a restart."""
    step_seconds = slices.SLICE_SECONDS / SLICE_ITEMS
    clock = SimpleNamespace(monotonic=itertools.count(0, step_seconds).__next__)
    monkeypatch.setattr(slices, "time", clock)
    monkeypatch.setattr(slices, "_BATCH_ITEMS", 1)
    shutil.copytree(_filled, tmp_path / "data")
    settings = Settings(data_dir=tmp_path / "data", host_memory="64MiB", disk_size="128MiB")

    async def run(work, core):
        assert len(core.cache.index) == CHUNKS
        await work(core)

    return lambda work: in_core(settings, partial(run, work))


def expire_all(core):
    return core.upkeep.expire_kv(lambda chunk: 0)


def invalidate(core):
    return core.lifecycle.invalidate(SPEC.name, Deadline.after(60))


async def steps_of(work, read):
    """By how much the reading changed, for each turn of the loop in which it did."""
    task, readings = asyncio.ensure_future(work), [read()]
    while not task.done():
        await asyncio.sleep(0)
        readings.append(read())
    task.result()
    return [abs(b - a) for a, b in itertools.pairwise(readings) if a != b]


def test_a_sharded_mapping_has_no_large_dict_and_can_change_while_it_is_walked():
    keys = [os.urandom(32) for _ in range(20_000)]
    mapping = Sharded()
    mapping.update(dict.fromkeys(keys, 1))
    assert max(map(len, mapping.shards.values())) < 200
    seen = []
    for key in mapping:
        seen.append(key)
        del mapping[key]
        mapping[b""] = 2
    assert sorted(seen) == sorted(keys)
    assert mapping == {b"": 2}


def test_a_start_makes_one_cohort_of_a_chain_and_finds_its_leaf(restarted):
    async def work(core):
        placement, disk = core.cache.placement, core.cache.backends[0]
        assert len({chunk.state for chunk in placement.index}) <= 2 * SESSIONS
        assert sum(map(disk.state.is_leaf, placement.index)) == SESSIONS
        victim = placement.policy.victim(disk.state, time.time(), lambda _: True)
        assert victim.info.start == SESSION_CHUNKS - 1

    restarted(work)


@pytest.mark.parametrize(
    "sweep",
    [invalidate, expire_all],
    ids=["invalidate", "kv_ttl"],
)
def test_all_kv_goes_in_slices_and_tails_first(restarted, sweep):
    async def work(core):
        index, tier = core.cache.index, core.cache.backends[0].state

        def count():
            # A chunk that left before its child would still be in the index.
            assert len(index) == tier.chunks
            return tier.chunks

        steps = await steps_of(sweep(core), count)
        assert sum(steps) == CHUNKS
        assert max(steps) <= SLICE_ITEMS + 1

    restarted(work)


def test_the_keys_that_went_with_their_tails_are_passed_over_in_slices(restarted, monkeypatch):
    async def work(core):
        index, asked = core.cache.index, []
        get = index.get
        monkeypatch.setattr(index, "get", lambda key: asked.append(key) or get(key))
        steps = await steps_of(invalidate(core), lambda: len(asked))
        assert sum(steps) >= CHUNKS
        assert max(steps) <= 2 * SLICE_ITEMS

    restarted(work)


def test_verify_names_the_checks_that_it_skips(restarted, monkeypatch):
    async def skipped(core):
        findings = accounts.Findings()
        await verify(core.sessions, core.cache, core.leases, core.chunks.refs, findings)
        assert findings.problems == []
        return [text.partition(",")[0] for text in findings.skipped]

    async def work(core):
        assert await skipped(core) == []
        with monkeypatch.context() as patch:
            patch.setattr(accounts, "_AUDIT_CHUNKS", CHUNKS // 100)
            expiry = asyncio.create_task(expire_all(core))
            while len(core.cache.index) == CHUNKS:
                await asyncio.sleep(0)
            assert await skipped(core) == ["the index's links", "the counts of chunks"]
            await expiry
        assert await skipped(core) == ["stray chunks"]

    restarted(work)


def test_a_long_flush_writes_heads_first(restarted, monkeypatch):
    async def work(core):
        cache, disk = core.cache, core.cache.backends[0]
        chunks = sorted(cache.index, key=lambda chunk: chunk.info.start)
        for chunk in chunks:
            with cache.host.take(chunk) as pages:
                cache.host.publish([chunk], pages)
            disk.remove(chunk)
        starts = []
        disk.tier.write = lambda items, _: starts.extend(info.start for info, _ in items)
        monkeypatch.setattr(write_back, "_FLUSH_CHUNKS", 300)
        writer = asyncio.create_task(core.cache.writers[0].run())
        await disk.finish_deletes()
        await core.cache.writers[0].write_through(chunks, Demand.NOBODY)
        writer.cancel()
        assert starts == [chunk.info.start for chunk in chunks]

    restarted(work)


def test_a_flush_offers_what_is_only_in_memory_in_slices(restarted):
    async def work(core):
        cache, disk = core.cache, core.cache.backends[0]
        for chunk in list(cache.index):
            with cache.host.take(chunk) as pages:
                cache.host.publish([chunk], pages)
            disk.remove(chunk)
        steps = await steps_of(cache._offer_pooled(disk), lambda: len(disk.queue))
        assert sum(steps) == CHUNKS
        assert max(steps) <= SLICE_ITEMS + 1

    restarted(work)


def test_a_delete_does_not_wait_for_all_that_has_expired(restarted):
    async def work(core):
        disk = core.cache.backends[0]
        session = await core.sync.find("default", "0", Deadline.after(20))
        (target,) = targets(core.namespaces, session)
        own = {info.key for info in own_chunks(target)}
        await expire_all(core)
        deleted, delete = [], disk.tier.delete
        disk.tier.delete = lambda keys, erased: (delete(keys, erased), deleted.extend(keys))
        assert await core.sessions.delete("default", "0", None)
        writer = asyncio.create_task(core.cache.writers[0].run())
        await core.cache.finish_deletes()
        assert own <= set(deleted)
        assert len(deleted) < CHUNKS
        await disk.deletes.finish_deferred()
        writer.cancel()
        assert list(disk.tier.scan()) == []

    restarted(work)


@pytest.mark.parametrize("room_chunks", [2 * CHUNKS, SESSION_CHUNKS])
def test_a_write_waits_only_for_the_deletes_that_make_its_room(restarted, room_chunks):
    async def work(core):
        cache, disk = core.cache, core.cache.backends[0]
        heads = [chunk for chunk in cache.index if chunk.parent is None]
        footprint_bytes = disk.tier.footprint(heads[0].info.size_bytes)
        for chunk in heads:
            cache.placement.pin(chunk)
        await expire_all(core)
        disk.state.capacity_bytes = room_chunks * footprint_bytes
        held_at_write, write = [], disk.tier.write
        disk.tier.write = lambda *what: (
            held_at_write.append({info.key for info, _ in disk.tier.scan()}),
            write(*what),
        )
        # Their old copies went last, and so are among the deferred.
        for chunk in heads:
            with cache.host.take(chunk) as pages:
                cache.commit([chunk], pages, None)
        writer = asyncio.create_task(core.cache.writers[0].run())
        await core.cache.writers[0].write_through(heads, Demand.NOBODY)
        (held,) = held_at_write
        assert len(held) + len(heads) <= room_chunks
        assert bool(held) or room_chunks < CHUNKS
        await disk.deletes.finish_deferred()
        writer.cancel()
        assert {info for info, _ in disk.tier.scan()} == {chunk.info for chunk in heads}

    restarted(work)
