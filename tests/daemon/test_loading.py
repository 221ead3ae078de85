"""Nobody is left waiting for a load, whichever way it ends."""

import asyncio
import time

from kvtier.cache.backends.write_queue import Demand
from kvtier.core.chunks import ChunkInfo
from kvtier.server.config.settings import Settings
from kvtier.wire.deadline import Deadline
from tests.memory import late_device
from tests.support.core import in_core
from tests.support.kv import CHUNK

MIB = 2**20
NAMESPACE = bytes(32)


def new_chunk(cache, number):
    info = ChunkInfo(b"%032d" % number, NAMESPACE, NAMESPACE, 0, CHUNK, MIB)
    return cache.index.insert(info, time.time())


def test_a_wait_for_gpu_pages_ends_when_the_victim_reaches_the_host_tier(tmp_path):
    settings = Settings(
        data_dir=tmp_path, gpu_memory="2MiB", host_memory="8MiB", disk_size=0, policy="lru"
    )

    async def run(core):
        cache, gpu = core.cache, next(iter(core.cache.gpus.values()))
        for number in range(2):
            with gpu.take(chunk := new_chunk(cache, number)) as pages:
                gpu.publish([chunk], pages)
        with cache.host.take(wanted := new_chunk(cache, 2)) as pages:
            cache.host.publish([wanted], pages)
        await gpu.promote([wanted], Deadline.after(10), insist=True)
        assert gpu.state.holds(wanted)
        assert all(chunk.tiers for chunk in cache.index) and len(cache.index) == 3

    with late_device.installed():
        in_core(settings, run)


def test_a_tier_that_cannot_start_a_read_costs_only_that_load(tmp_path, monkeypatch):
    settings = Settings(data_dir=tmp_path, host_memory="8MiB", disk_size="64MiB")

    def refuse(reads):
        raise RuntimeError("can't start new thread")

    async def run(core):
        cache, (writer,) = core.cache, core.cache.writers
        writing = asyncio.create_task(writer.run())
        with cache.host.take(chunk := new_chunk(cache, 0)) as pages:
            cache.commit([chunk], pages, None)
        await writer.write_through([chunk], Demand.NOBODY)
        writing.cancel()
        cache.host.remove(chunk)
        async with asyncio.timeout(10):
            with monkeypatch.context() as patch:
                patch.setattr(writer.backend.tier, "start_reads", refuse)
                await cache.loader.bring([chunk], Deadline.after(10))
            assert not cache.host.state.holds(chunk)
            await cache.loader.bring([chunk], Deadline.after(10))
        assert cache.host.state.holds(chunk)

    in_core(settings, run)
