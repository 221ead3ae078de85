"""An answer of the bucket that a delete has overtaken is not believed."""

import asyncio

import pytest

from kvtier.server.config.settings import Settings
from kvtier.wire.deadline import Deadline
from tests.support.core import in_core
from tests.support.kv import SPEC, save, tokens_for


@pytest.mark.parametrize(("deletes", "believed"), [(0, 4), (1, 3)])
def test_a_chunk_that_is_deleted_while_it_is_asked_about(
    node, bucket, endpoint, monkeypatch, deletes, believed
):
    daemon = node(disk_size="0")
    save(daemon.cache(SPEC), "chat", tokens_for(1, 1024))
    daemon.move("chat", "s3")
    assert daemon.stop() == 0
    sizes = {"host_memory": "32MiB", "disk_size": "0"}
    settings = Settings(data_dir=daemon.data_dir, s3=bucket.url, s3_endpoint=endpoint, **sizes)

    async def survey(core):
        (backend,), loop = core.cache.backends, asyncio.get_running_loop()
        find = backend.s3.find

        async def delete(infos):
            for info in infos[len(infos) - deletes :]:
                backend.deletes.add(info.key)
            await backend.deletes.drain(backend.delete)

        def find_late(infos):
            found = find(infos)
            asyncio.run_coroutine_threadsafe(delete(infos), loop).result()
            return found

        backend.s3.find = find_late
        session = await core.sync.find("default", "chat", Deadline.after(30))
        await core.lifecycle.survey(session, Deadline.after(30))
        return backend.state.chunks

    monkeypatch.setattr("kvtier.remote.s3.calls.BEST_EFFORT_SECONDS", 20)
    assert in_core(settings, survey) == believed == len(bucket.chunks())
