"""Deletes of KV that are queued at a restart finish, and spare what was saved again."""

import asyncio

import pytest

from kvtier.server.assembly import tiers
from kvtier.server.config.settings import Settings
from kvtier.wire.deadline import Deadline
from tests.s3.test_outages import flushes
from tests.support.core import in_core
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

NAMES = ("deleted", "dropped", "edited", "expired", "again", "kept")
TOKENS = {name: tokens_for(seed, 2 * CHUNK + 100) for seed, name in enumerate(NAMES)}
SIZES = {"host_memory": "32MiB", "disk_size": "128MiB"}


def disk_chunks(daemon):
    return daemon.status()["tiers"]["disk"]["chunks"]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_deletes_from_an_outage_finish_after_restarts(node, proxy, bucket, ending):
    daemon = node(s3_endpoint=proxy.endpoint, policy="lru", shutdown_timeout="1s")
    cache = daemon.cache(SPEC)
    for name, tokens in TOKENS.items():
        save(cache, name, tokens)
    daemon.flush()
    assert len(bucket.chunks()) == 18

    # After this the daemon does not know what the bucket has.
    daemon.kill()
    cache = daemon.start(write_delay="0").cache(SPEC)
    proxy.fail("403")
    cache.delete("deleted")
    cache.drop("dropped")
    cache.save("expired", TOKENS["expired"], kv_ttl=0.01)
    cache.delete("again")
    wait_until(lambda: disk_chunks(daemon) == 6)
    save(cache, "again", TOKENS["again"])
    wait_until(lambda: disk_chunks(daemon) == 9)
    cache.save("edited", TOKENS["edited"][:CHUNK], replace=True)
    daemon.move("again", "disk")
    getattr(daemon, ending)()
    assert len(bucket.chunks()) == 18

    proxy.heal()
    daemon.start()
    wait_until(lambda: flushes(daemon))
    assert len(bucket.chunks()) == disk_chunks(daemon) == 7

    # No delete is left over to take what was saved again.
    daemon.kill()
    daemon.start().flush()
    other = node().cache(SPEC)
    for name in ("again", "kept"):
        assert restore(other, name, TOKENS[name]).by_tier == {"s3": len(TOKENS[name])}
    daemon.assert_sound()


def test_kv_that_reached_only_the_disk_is_uploaded_after_a_crash(node, proxy, bucket):
    daemon, tokens = node(s3_endpoint=proxy.endpoint, write_delay="0"), TOKENS["kept"]
    proxy.fail("403")
    save(daemon.cache(SPEC), "chat", tokens)
    daemon.move("chat", "disk")
    daemon.kill()
    proxy.heal()
    assert not bucket.chunks()
    daemon.start().flush()
    assert restore(node().cache(SPEC), "chat", tokens).by_tier == {"s3": len(tokens)}


@pytest.mark.parametrize("settings", [{"host_memory": "0"}, {}], ids=str)
def test_what_the_write_budget_declines_reaches_the_bucket(node, bucket, settings):
    daemon, tokens = node(disk_writes_per_day="0", **settings), TOKENS["kept"]
    save(daemon.cache(SPEC), "chat", tokens)
    daemon.flush()
    assert (len(bucket.chunks()), disk_chunks(daemon)) == (3, 0)


def test_deletes_that_no_tier_had_begun_finish_however_many(node, bucket, endpoint, monkeypatch):
    daemon = node(policy="lru")
    for name, tokens in TOKENS.items():
        save(daemon.cache(SPEC), name, tokens)
    assert daemon.stop() == 0
    settings = Settings(data_dir=daemon.data_dir, s3=bucket.url, s3_endpoint=endpoint, **SIZES)
    monkeypatch.setitem(tiers._MAX_QUEUED_DELETES, "s3", 4)

    async def delete(core):
        for name in NAMES[:-1]:
            assert await core.sessions.delete("default", name, None)
        await core.sessions.journal.commit([])

    async def finish(core):
        disk, s3 = core.cache.backends
        assert (disk.state.chunks, len(list(disk.tier.scan())), len(bucket.chunks())) == (3, 18, 18)
        writers = [asyncio.create_task(writer.run()) for writer in core.cache.writers]
        async with asyncio.timeout_at(Deadline.after(60).at):
            for one in core.cache.writers:
                await one.flush()
        for writer in writers:
            writer.cancel()
        assert len(list(disk.tier.scan())) == len(bucket.chunks()) == 3
        assert not disk.deletes.log.read(None) and not s3.deletes.log.read(None)

    in_core(settings, delete)
    in_core(settings, finish)
