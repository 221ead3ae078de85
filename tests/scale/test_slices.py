"""Work on the whole store gives the loop turns. The clock here counts readings, not seconds."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from kvtier.core.sharded import Sharded
from kvtier.eventloop import slices
from kvtier.server.config.settings import Settings
from kvtier.server.maintenance import accounts, upkeep
from kvtier.server.maintenance.verify import verify
from kvtier.server.storage import assemble
from kvtier.wire.deadline import Deadline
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
def in_store(_filled, tmp_path, monkeypatch):
    """Runs a coroutine function with the store, as a daemon finds it at a restart."""
    step_seconds = slices.SLICE_SECONDS / SLICE_ITEMS
    clock = SimpleNamespace(monotonic=itertools.count(0, step_seconds).__next__)
    monkeypatch.setattr(slices, "time", clock)
    shutil.copytree(_filled, tmp_path / "data")
    settings = Settings(data_dir=tmp_path / "data", host_memory="64MiB", disk_size="128MiB")

    async def run(work):
        with contextlib.ExitStack() as cleanup:
            store = (await assemble(settings, cleanup)).store
            assert len(store.mover.placement.index) == CHUNKS
            await work(store)

    return lambda work: asyncio.run(run(work))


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


def test_a_start_makes_one_cohort_of_a_chain_and_finds_its_leaf(in_store):
    async def work(store):
        placement, disk = store.mover.placement, store.mover.backings[0]
        assert len({chunk.state for chunk in placement.index}) <= 2 * SESSIONS
        assert sum(map(disk.state.is_leaf, placement.index)) == SESSIONS
        victim = placement.policy.victim(disk.state, time.time(), lambda _: True)
        assert victim.info.start == SESSION_CHUNKS - 1

    in_store(work)


@pytest.mark.parametrize(
    "sweep",
    [lambda store: store.invalidate(SPEC.name), lambda store: upkeep.expire_kv(store, 0)],
    ids=["invalidate", "kv_ttl"],
)
def test_all_kv_goes_in_slices_and_tails_first(in_store, sweep):
    async def work(store):
        index, tier = store.mover.placement.index, store.mover.backings[0].state

        def count():
            # A chunk that left before its child would still be in the index.
            assert len(index) == tier.chunks
            return tier.chunks

        steps = await steps_of(sweep(store), count)
        assert sum(steps) == CHUNKS
        assert max(steps) <= SLICE_ITEMS + 1

    in_store(work)


def test_the_keys_that_went_with_their_tails_are_passed_over_in_slices(in_store, monkeypatch):
    async def work(store):
        index, asked = store.mover.placement.index, []
        get = index.get
        monkeypatch.setattr(index, "get", lambda key: asked.append(key) or get(key))
        steps = await steps_of(store.invalidate(SPEC.name), lambda: len(asked))
        assert sum(steps) >= CHUNKS
        assert max(steps) <= 2 * SLICE_ITEMS

    in_store(work)


def test_verify_names_the_checks_that_it_skips(in_store, monkeypatch):
    async def skipped(store):
        findings = await verify(store, Deadline.after(60))
        assert findings.problems == []
        return [text.partition(",")[0] for text in findings.skipped]

    async def work(store):
        assert await skipped(store) == []
        with monkeypatch.context() as patch:
            patch.setattr(accounts, "_AUDIT_CHUNKS", CHUNKS // 100)
            expiry = asyncio.create_task(upkeep.expire_kv(store, 0))
            while len(store.mover.placement.index) == CHUNKS:
                await asyncio.sleep(0)
            assert await skipped(store) == ["the index's links", "the counts of chunks"]
            await expiry
        assert await skipped(store) == ["stray chunks"]

    in_store(work)


def test_a_long_flush_writes_heads_first(in_store, monkeypatch):
    async def work(store):
        mover, disk = store.mover, store.mover.backings[0]
        chunks = sorted(mover.placement.index, key=lambda chunk: chunk.info.start)
        for chunk in chunks:
            with mover.host.take(chunk) as pages:
                mover.host.publish(chunk, pages)
            disk.remove(chunk)
        starts = []
        disk.tier.write = lambda items, _: starts.extend(info.start for info, _ in items)
        monkeypatch.setattr(write_back, "_BATCH_KEYS", 300)
        writer = asyncio.create_task(disk.run())
        await disk.finish_deletes()
        await disk.write_now(chunks)
        writer.cancel()
        assert starts == [chunk.info.start for chunk in chunks]

    in_store(work)


def test_a_flush_offers_what_is_only_in_memory_in_slices(in_store):
    async def work(store):
        mover, disk = store.mover, store.mover.backings[0]
        for chunk in list(mover.placement.index):
            with mover.host.take(chunk) as pages:
                mover.host.publish(chunk, pages)
            disk.remove(chunk)
        steps = await steps_of(mover.offer_pooled(disk), lambda: disk.pending_writes)
        assert sum(steps) == CHUNKS
        assert max(steps) <= SLICE_ITEMS + 1

    in_store(work)


def test_a_delete_does_not_wait_for_all_that_has_expired(in_store):
    async def work(store):
        disk = store.mover.backings[0]
        session = await store.find("default", "0", Deadline.after(20))
        (target,) = store.targets(session)
        own = {info.key for info in store.chains.own_chunks(target)}
        await upkeep.expire_kv(store, 0)
        deleted, delete = [], disk.tier.delete
        disk.tier.delete = lambda keys: (delete(keys), deleted.extend(keys))
        assert await store.sessions.delete("default", "0", None)
        writer = asyncio.create_task(disk.run())
        await store.mover.finish_deletes()
        assert own <= set(deleted)
        assert len(deleted) < CHUNKS
        await disk.finish_discards()
        writer.cancel()
        assert list(disk.tier.scan()) == []

    in_store(work)


@pytest.mark.parametrize("room_chunks", [2 * CHUNKS, SESSION_CHUNKS])
def test_a_write_waits_only_for_the_deletes_that_make_its_room(in_store, room_chunks):
    async def work(store):
        mover, disk = store.mover, store.mover.backings[0]
        heads = [chunk for chunk in mover.placement.index if chunk.parent is None]
        footprint_bytes = disk.tier.footprint(heads[0].info.size_bytes)
        for chunk in heads:
            mover.placement.pin(chunk)
        await upkeep.expire_kv(store, 0)
        disk.state.capacity_bytes = room_chunks * footprint_bytes
        held_at_write, write = [], disk.tier.write
        disk.tier.write = lambda *what: (
            held_at_write.append({info.key for info, _ in disk.tier.scan()}),
            write(*what),
        )
        # Their old copies went last, and so are among the deferred.
        for chunk in heads:
            with mover.host.take(chunk) as pages:
                mover.commit(chunk, pages, None)
        writer = asyncio.create_task(disk.run())
        await disk.write_now(heads)
        (held,) = held_at_write
        assert len(held) + len(heads) <= room_chunks
        assert bool(held) or room_chunks < CHUNKS
        await disk.finish_discards()
        writer.cancel()
        assert {info for info, _ in disk.tier.scan()} == {chunk.info for chunk in heads}

    in_store(work)
