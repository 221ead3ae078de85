"""An answer of the bucket that a delete has overtaken is not believed."""

import asyncio
import contextlib

import pytest

from kvtier.server.config.settings import Settings
from kvtier.server.storage import assemble
from kvtier.wire.deadline import Deadline
from tests.support.kv import SPEC, save, tokens_for


@pytest.mark.parametrize(("deletes", "believed"), [(0, 4), (1, 3)])
def test_a_chunk_that_is_deleted_while_it_is_asked_about(node, bucket, endpoint, deletes, believed):
    daemon = node(disk_size="0")
    save(daemon.cache(SPEC), "chat", tokens_for(1, 1024))
    daemon.move("chat", "s3")
    assert daemon.stop() == 0
    sizes = {"host_memory": "32MiB", "disk_size": "0"}
    settings = Settings(data_dir=daemon.data_dir, s3=bucket.url, s3_endpoint=endpoint, **sizes)

    async def survey(cleanup):
        store = (await assemble(settings, cleanup)).store
        (backing,), find = store.mover.backings, store.elsewhere._find

        async def find_late(infos):
            found = await find(infos)
            for info in infos[len(infos) - deletes :]:
                backing.doom(info.key)
            await backing._delete_doomed()
            return found

        store.elsewhere._find = find_late
        session = await store.find("default", "chat", Deadline.after(30))
        await store.survey(session, Deadline.after(30))
        return backing.state.chunks

    async def run():
        with contextlib.ExitStack() as cleanup:
            return await survey(cleanup)

    assert asyncio.run(run()) == believed == len(bucket.chunks())
